"""Reads a `Rollout`, whose function makes many microbatches in one call."""

import numbers
from typing import Any

from quadriga.train.core.binding import by_name, unfilled
from quadriga.train.core.errors import last_line_of
from quadriga.train.core.rollout import Rollout
from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.seeding import Generators, Reseed
from quadriga.train.data.sources.base import ReadRequest, Source
from quadriga.train.data.sources.function import checked_batch
from quadriga.wire.errors import suggest

ROLLOUT_NAMES = ("model", "indices", "rngs", "step", "reseed")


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

        def make(reseed: Reseed) -> HostBatch:
            def for_row(row: int) -> None:
                reseed(int(arguments["starts"][row]))

            for_row(0)
            made = self._call({**arguments, "indices": indices.copy(), "reseed": for_row})
            return checked_batch(self._fields, made, indices)

        return self._generators.run(make, request.seed, request.random_stream, 0)
