"""Reads from a data function, which returns one microbatch for each call."""

import io
from collections.abc import Callable, Iterator, Sized
from typing import Any

from quadriga.train.core.binding import by_name, parameter_names, unfilled
from quadriga.train.core.errors import TaskError, definition_of, last_line_of
from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.reachable import is_user_module, references
from quadriga.train.data.seeding import Reseed
from quadriga.train.data.shuffle import Indices
from quadriga.train.data.sources.base import ReadRequest
from quadriga.train.data.sources.user_code import STREAM_ADVICE, UserCodeSource
from quadriga.wire.errors import suggest

DATA_NAMES = ("step", "indices", "rng", "model")


class FunctionSource(UserCodeSource):
    precedence = 10
    state_error = (
        f"its data depends on more than its arguments. {STREAM_ADVICE} A function gets `indices` "
        "and `step` for its position, and may draw from `rng`, NumPy, `random` or PyTorch."
    )

    def __init__(self, function: Callable[..., Any], fields: Fields) -> None:
        super().__init__(function, fields)
        for name in unfilled(function, DATA_NAMES):
            raise TaskError(
                f"{definition_of(function)}: the data function has a parameter {name!r} that "
                f"Quadriga cannot fill. {suggest(name, DATA_NAMES)}"
            )
        self._call = by_name(function)
        self.wants = frozenset(parameter_names(function))
        if not self.wants and _calls_next(function):
            self._refuse_state("takes from an iterator")

    @staticmethod
    def matches(data: Any) -> bool:
        return callable(data)

    @staticmethod
    def defined_at(data: Any) -> str:
        return last_line_of(data)

    def _read(self, request: ReadRequest, reseed: Reseed) -> HostBatch:
        reseed(0)
        columns = self._call({**request.arguments, "indices": request.indices.copy()})
        return checked_batch(self._fields, columns, request.indices)


def checked_batch(fields: Fields, returned: Any, indices: Indices) -> HostBatch:
    """Copies what a function `returned`, which must have an example for each index."""
    if isinstance(returned, Iterator):
        fields.refuse(f"returns an iterator, not a dict of arrays. {STREAM_ADVICE}")
    if not isinstance(returned, Sized):
        fields.refuse(
            f"returns a {type(returned).__name__}. Return an array, or a dict or tuple of them."
        )
    batch = fields.batch_of(returned, indices.tolist())
    if (rows := len(next(iter(batch.values())))) != len(indices):
        fields.refuse(
            f"returns {rows} examples for a microbatch of {len(indices)}. Take the parameter "
            "`indices`, and return len(indices) examples."
        )
    return batch


def _calls_next(function: Any) -> bool:
    """Detects an iterator from the code, since comparing reads misses one with equal batches."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return "next" in names and any(
        isinstance(part, Iterator) and not isinstance(part, io.IOBase)
        for _, part in references(function, is_user_module)
    )
