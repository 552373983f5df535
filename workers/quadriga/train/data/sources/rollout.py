"""Reads a `Rollout`, whose function makes many microbatches in one call."""

import numbers
from typing import Any

from quadriga.train.core.binding import by_name, unfilled
from quadriga.train.core.errors import last_line_of
from quadriga.train.core.media import Image, Text
from quadriga.train.core.rollout import Rollout
from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.seeding import Generators, Reseed
from quadriga.train.data.sources.base import ReadRequest, Source
from quadriga.train.data.sources.function import checked_batch
from quadriga.wire.errors import suggest
from quadriga.wire.metric_names import MAX_NAME_CHARS

ROLLOUT_NAMES = ("model", "indices", "rngs", "step", "reseed", "show")


class RolloutSource(Source):
    precedence = 50
    is_rollout = True
    runs_user_code = True
    wants = frozenset({"model"})

    def __init__(self, data: Rollout, fields: Fields) -> None:
        super().__init__(data, fields)
        if not callable(data.function):
            fields.refuse("is a Rollout without a function. Pass one, without calling it.")
        for name in unfilled(data.function, ROLLOUT_NAMES):
            fields.refuse(
                f"has a parameter {name!r} that Quadriga cannot fill. "
                f"{suggest(name, ROLLOUT_NAMES)}"
            )
        size: Any = data.size
        if size is not None and not (isinstance(size, numbers.Integral) and int(size) >= 0):
            fields.refuse(f"has the size {size!r}. Give the number of its examples.")
        self.size = None if size is None else int(size)
        self._call, self._generators = by_name(data.function), Generators(data.function)
        self._shown: dict[str, Image | Text] = {}

    @staticmethod
    def matches(data: Any) -> bool:
        return isinstance(data, Rollout)

    @staticmethod
    def defined_at(data: Any) -> str | None:
        return last_line_of(data.function) if callable(data.function) else None

    def read(self, request: ReadRequest) -> HostBatch:
        """A request without the model is for the fields' shapes, and gets blank examples."""
        indices, arguments = request.indices, request.arguments
        if "model" not in arguments:
            return self._fields.collate([self._data.blank] * len(indices), indices.tolist())

        shown: dict[str, Image | Text] = {}

        def show(name: str, item: Image | Text) -> None:
            is_name = isinstance(name, str) and 0 < len(name) < MAX_NAME_CHARS // 2
            if not (is_name and name.isprintable() and isinstance(item, Image | Text)):
                self._fields.refuse("must give `show` a short name and an Image or a Text.")
            shown[name] = item

        def make(reseed: Reseed) -> HostBatch:
            def for_row(row: int) -> None:
                reseed(int(arguments["starts"][row]))

            for_row(0)
            given = {"indices": indices.copy(), "reseed": for_row, "show": show}
            return checked_batch(self._fields, self._call({**arguments, **given}), indices)

        batch = self._generators.run(make, request.seed, request.random_stream, 0)
        self._shown = shown | self._shown
        return batch

    def take_shown(self) -> dict[str, Image | Text]:
        shown, self._shown = self._shown, {}
        return shown
