"""Reads a data set with `__len__` and `__getitem__`, as Grain, Hugging Face and PyTorch have."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.seeding import Reseed
from quadriga.train.data.sources.base import ReadRequest
from quadriga.train.data.sources.user_code import STREAM_ADVICE, UserCodeSource

_NEIGHBOURS_COMPARED = 32
_IMMUTABLE = (int, float, str, bytes, np.generic)


class DatasetSource(UserCodeSource):
    precedence = 20
    state_error = (
        f"its examples depend on more than their index. {STREAM_ADVICE} "
        "Take random numbers from NumPy, `random` or PyTorch, which are seeded for you."
    )

    def __init__(self, data: Any, fields: Fields) -> None:
        super().__init__(data, fields)
        self._has_batched_read = hasattr(data, "__getitems__")  # PyTorch's convention.
        self._reuses_memory = False
        self.size = len(data)
        if self.size == sys.maxsize:  # Grain's length for a data set that repeats for ever.
            fields.refuse("has no end. Remove .repeat(): Quadriga repeats and shuffles the epochs.")

    @staticmethod
    def matches(data: Any) -> bool:
        return hasattr(data, "__len__") and hasattr(data, "__getitem__")

    def read(self, request: ReadRequest) -> HostBatch:
        is_first = not self._reads
        batch = super().read(request)
        if is_first and self._fields.large_values:
            # Timestamps that float32 would merge are neighbours, which a shuffled batch lacks.
            neighbours = np.arange(min(len(self._data), _NEIGHBOURS_COMPARED))
            self._read_seeded(request._replace(indices=neighbours))
        return batch

    def _read(self, request: ReadRequest, reseed: Reseed) -> HostBatch:
        indices: list[int] = request.indices.tolist()
        rows = None
        # Random draws made for a whole microbatch would depend on the microbatch size.
        if self._has_batched_read and not self._generators.used and not self._reuses_memory:
            rows = self._data.__getitems__(indices)
            if isinstance(rows, Mapping):
                return self._fields.narrowed(self._fields.numeric(rows), copy=True)
            self._reuses_memory = _share_memory(rows)
        if rows is None or self._reuses_memory:
            rows = []
            for row, index in enumerate(indices):
                reseed(row)
                rows.append(self._copied(self._example(index)))
        return self._fields.narrowed(self._fields.numeric(self._columns(indices, rows)))

    def _example(self, index: int) -> Any:
        if not self._has_batched_read:
            return self._data[index]
        rows = self._data.__getitems__([index])
        if isinstance(rows, Mapping):
            return {name: next(iter(column)) for name, column in rows.items()}
        return rows[0]

    def _copied(self, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        return {n: _copy(value) if self._fields.is_wanted(n) else value for n, value in row.items()}

    def _columns(self, indices: list[int], rows: Sequence[Any]) -> dict[str, list[Any]]:
        for index, row in zip(indices, rows, strict=True):
            if row is None:
                self._fields.refuse(
                    f"gives None for example {index}, as a lazy .filter() does for those that it "
                    "drops. Filter beforehand, or keep the example and give it a weight of 0."
                )
            if not isinstance(row, Mapping):
                self._fields.refuse(
                    f"gives a {type(row).__name__} for example {index}. Make each example a dict, "
                    "such as {'x': x, 'y': y}, so that the loss can name its fields."
                )
            if row.keys() != rows[0].keys():
                self._fields.refuse(
                    f"has the fields {', '.join(rows[0])} in example {indices[0]}, but "
                    f"{', '.join(row)} in example {index}. Give all examples the same fields."
                )
        return {name: [row[name] for row in rows] for name in rows[0]}


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    with contextlib.suppress(ValueError):  # A ragged value is reported later, with its field.
        array = np.asarray(value)
        return value if array.dtype == object and not array.ndim else array.copy()
    return copy.copy(value)


def _share_memory(rows: Sequence[Any]) -> bool:
    """Whether examples overlap in memory, as when a data set refills one scratch array."""
    if not all(isinstance(row, Mapping) for row in rows):
        return False
    for name in rows[0]:
        values = [row.get(name) for row in rows]
        values = [v for v in values if v is not None and not isinstance(v, _IMMUTABLE)]
        # Only PyTorch's tensors have `data_ptr`.
        views = [v for v in values if isinstance(v, np.ndarray) or hasattr(v, "data_ptr")]
        spans = sorted(byte_bounds(np.asarray(view)) for view in views)
        if _repeats(values) or any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
            return True
    return _repeats(rows)


def _repeats(objects: Sequence[Any]) -> bool:
    return len(set(map(id, objects))) < len(objects)
