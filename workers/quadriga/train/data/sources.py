"""The three kinds of data behind one way to read examples."""

import abc
import contextlib
import copy
import functools
import io
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from quadriga.train.core.binding import (
    LOSS_NAMES,
    by_name,
    check_data_function,
    parameter_names,
    unfilled,
)
from quadriga.train.core.errors import TaskError, last_line_of
from quadriga.train.core.task import Records, Task
from quadriga.train.data.fields import Fields
from quadriga.train.data.fields import HostBatch as HostBatch
from quadriga.train.data.reachable import is_users, parts_of
from quadriga.train.data.read_lock import TURNS
from quadriga.train.data.seeding import Generators, Positions, Seed
from quadriga.train.data.shuffle import Indices, shuffled_indices

Context = Mapping[str, Any]

_READS_BEFORE_SECOND_CHECK = 32
"""Each later check comes after twice as many."""
_NEIGHBOURS_COMPARED = 32
_IMMUTABLE = (int, float, str, bytes, np.generic)
_STREAM_ADVICE = (
    "A resumed job, and each host of a gang, must be able to read any step's data, so streams "
    "and iterators are not supported. Pass the data set behind the stream (for a DataLoader, its "
    ".dataset), write the stream to arrays or files first, or compute each example from its index."
)


class Source(abc.ABC):
    """Examples by number."""

    size: int | None = None
    """None for a function, which never runs out."""

    wants: frozenset[str] = frozenset()
    """The names that `read` needs in its context."""

    is_in_arrays = False
    """Whether many steps' examples can be read at once."""

    runs_users_code = False
    """If not, any number of threads may read at once."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self.reader_failures = Counter[object]()
        """By way of starting readers, so that each evaluation need not find them out again."""

    @property
    def fields(self) -> list[str]:
        """Every numeric field that was seen, wanted or not."""
        return self._fields.numeric_names

    def training_indices(self, seed: int, start: int, count: int) -> Indices:
        """The examples at `count` positions from `start` of the training order."""
        if self.size is None:
            return np.arange(start, start + count)
        return shuffled_indices(self.size, seed, start, count)

    @abc.abstractmethod
    def read(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        """One row per index in each field."""


class Arrays(Source):
    is_in_arrays = True

    def __init__(self, columns: Mapping[str, Any], fields: Fields) -> None:
        super().__init__(fields)
        for name, column in columns.items():
            if hasattr(column, "__getitems__"):  # As the splits of a Hugging Face DatasetDict.
                fields.refuse(f"holds data sets, not arrays. Choose one, as in splits[{name!r}].")
        self.arrays = fields.numeric(columns)
        self.size = len(next(iter(self.arrays.values())))

    def read(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        return self._fields.narrowed({name: rows[indices] for name, rows in self.arrays.items()})


class _BuiltIn(Source):
    """One of Quadriga's own data sets, which draw nothing and share nothing between reads."""

    def __init__(self, records: Any, fields: Fields) -> None:
        super().__init__(fields)
        self._records, self.size = records, len(records)

    def read(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        return self._fields.narrowed(self._fields.numeric(self._records.__getitems__(indices)))


class _UsersCode(Source):
    """Runs one read at a time, with seeded generators, and checks that reads can be repeated."""

    runs_users_code = True

    def __init__(self, data: Any, fields: Fields) -> None:
        super().__init__(fields)
        self._generators = Generators(data)
        self._reads, self._next_check = 0, _READS_BEFORE_SECOND_CHECK
        self._first: tuple[Callable[[], HostBatch], HostBatch] | None = None

    def read(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        read = functools.partial(self._seeded, indices, positions, context)
        batch = read()
        if not self._reads:
            batch = self._made_repeatable(read, batch)
            # Code that keeps the latest batch, or counts epochs, is found out only later.
            self._first = None if "model" in context else (read, batch)
        self._reads += 1
        if self._reads >= self._next_check and self._first:
            read_first, first = self._first
            self._check_same(first, read_first())
            self._next_check *= 2  # Only once it has passed: a caller may ignore a failed read.
        return batch

    @abc.abstractmethod
    def _read(self, indices: Indices, context: Context, seed: Seed) -> HostBatch:
        """Shares no memory with the user's code, which may write there again."""

    @abc.abstractmethod
    def _refuse_state(self, symptom: str) -> NoReturn: ...

    def _seeded(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        read = functools.partial(self._read, indices, context)
        with TURNS.take() as turn:
            try:
                return self._generators.run(read, positions, turn)
            except StopIteration:
                self._refuse_state("takes from an iterator, which has ended")

    def _made_repeatable(self, read: Callable[[], HostBatch], batch: HostBatch) -> HostBatch:
        if self._generators.find_held():
            batch = read()
        again = read()
        # A library's own generators may name its temporary files, so they are the last resort.
        if _differing(batch, again) and self._generators.find_held(in_libraries=True):
            batch, again = read(), read()
        self._check_same(batch, again)
        return batch

    def _check_same(self, batch: HostBatch, again: HostBatch) -> None:
        for name in _differing(batch, again):
            self._refuse_state(f"gives other values in {name!r} when it is asked again")


class _Records(_UsersCode):
    def __init__(self, records: Records, fields: Fields) -> None:
        super().__init__(records, fields)
        self._records = records
        self._reads_many = hasattr(records, "__getitems__")  # PyTorch's convention.
        self._reuses_memory = False
        self.size = len(records)
        if self.size == sys.maxsize:  # Grain's length for a data set that repeats for ever.
            fields.refuse("has no end. Remove .repeat(): Quadriga repeats and shuffles the epochs.")

    def read(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        is_first = not self._reads
        batch = super().read(indices, positions, context)
        if is_first and self._fields.large_values:
            # Timestamps that float32 would merge lie side by side, and a shuffle parts them.
            self._seeded(np.arange(min(len(self._records), _NEIGHBOURS_COMPARED)), positions, {})
        return batch

    def _read(self, indices: Indices, context: Context, seed: Seed) -> HostBatch:
        numbers: list[int] = indices.tolist()
        rows = None
        # Draws for a whole microbatch would depend on how the batch is cut.
        if self._reads_many and not self._generators.are_used and not self._reuses_memory:
            rows = self._records.__getitems__(numbers)  # type: ignore[attr-defined]
            if isinstance(rows, Mapping):
                return self._fields.narrowed(self._fields.numeric(rows), copy=True)
            self._reuses_memory = _share_memory(rows)
        if rows is None or self._reuses_memory:
            rows = []
            for row, number in enumerate(numbers):
                seed(row)
                rows.append(self._copied(self._example(number)))
        return self._fields.narrowed(self._fields.numeric(self._columns(numbers, rows)))

    def _example(self, index: int) -> Any:
        if not self._reads_many:
            return self._records[index]
        rows = self._records.__getitems__([index])  # type: ignore[attr-defined]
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

    def _refuse_state(self, symptom: str) -> NoReturn:
        self._fields.refuse(
            f"{symptom}, so its examples depend on more than their index. {_STREAM_ADVICE} "
            "Take random numbers from NumPy, `random` or PyTorch, which are seeded for you."
        )


class _Function(_UsersCode):
    def __init__(self, function: Callable[..., Any], fields: Fields) -> None:
        super().__init__(function, fields)
        check_data_function(function)
        self._call = by_name(function)
        self.wants = frozenset(parameter_names(function))
        if not self.wants and _calls_next(function):
            self._refuse_state("takes from an iterator")

    def read(self, indices: Indices, positions: Positions, context: Context) -> HostBatch:
        batch = super().read(indices, positions, context)
        rows = len(next(iter(batch.values())))
        if rows != len(indices):
            self._fields.refuse(
                f"returns {rows} examples for a microbatch of {len(indices)}. Take the parameter "
                "`indices`, and return len(indices) examples."
            )
        return batch

    def _read(self, indices: Indices, context: Context, seed: Seed) -> HostBatch:
        seed(0)
        columns = self._call({**context, "indices": indices.copy()})
        if isinstance(columns, Iterator):
            self._fields.refuse(f"returns an iterator, not a dict of arrays. {_STREAM_ADVICE}")
        if not isinstance(columns, Mapping):
            self._fields.refuse(f"returns a {type(columns).__name__}. Return a dict of arrays.")
        return self._fields.narrowed(self._fields.numeric(columns), copy=True)

    def _refuse_state(self, symptom: str) -> NoReturn:
        self._fields.refuse(
            f"{symptom}, so its data depends on more than its arguments. {_STREAM_ADVICE} A "
            "function gets `indices` and `step` for its position, and may draw from `rng`, NumPy, "
            "`random` or PyTorch."
        )


def _calls_next(function: Any) -> bool:
    """Finds an iterator even if its first batches are alike."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return "next" in names and any(
        isinstance(part, Iterator) and not isinstance(part, io.IOBase)
        for _, part in parts_of(function, is_users)
    )


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    with contextlib.suppress(ValueError):  # It is ragged, which is reported with its field.
        array = np.asarray(value)
        return value if array.dtype == object and not array.ndim else array.copy()
    return copy.copy(value)


def _share_memory(rows: Sequence[Any]) -> bool:
    """Whether one example may be written over another, as in a Subset of such a data set."""
    if not all(isinstance(row, Mapping) for row in rows):
        return False
    for name in rows[0]:
        values = [row.get(name) for row in rows]
        values = [v for v in values if v is not None and not isinstance(v, _IMMUTABLE)]
        spans = sorted(byte_bounds(np.asarray(v)) for v in values if _is_viewable(v))
        if _repeats(values) or any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
            return True
    return _repeats(rows)


def _is_viewable(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "data_ptr")  # Or PyTorch's tensor.


def _repeats(objects: Sequence[Any]) -> bool:
    return len(set(map(id, objects))) < len(objects)


def _differing(batch: HostBatch, other: HostBatch) -> list[str]:
    return [n for n, column in batch.items() if n not in other or not _is_close(column, other[n])]


def _is_close(column: np.ndarray, other: np.ndarray) -> bool:
    """Sums on a GPU, or over several threads, may round differently each time."""
    if column.shape != other.shape or column.dtype.kind in "biu":
        return np.array_equal(column, other)
    if column.tobytes() == other.tobytes():
        return True
    column, other = column.astype(np.complex128), other.astype(np.complex128)
    finite = column[np.isfinite(column)]
    spread = float(finite.std()) if finite.size else 0.0
    return bool(np.allclose(column, other, rtol=1e-6, atol=1e-4 * spread, equal_nan=True))


def open_source(task: Task, label: Literal["train_data", "eval_data"]) -> Source:
    """The task's loss decides which fields are read."""
    data, place = getattr(task, label), task.defined_at

    def fields_at(place: str) -> Fields:
        required = unfilled(task.loss, LOSS_NAMES)
        return Fields(f"{place}: {label}", parameter_names(task.loss), required)

    source: Source
    if isinstance(data, Mapping):
        source = Arrays(data, fields_at(place))
    elif hasattr(data, "iloc") and hasattr(data, "columns"):  # Its [] takes a column, not a row.
        source = Arrays(dict(data.items()), fields_at(place))
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        is_built_in = type(data).__module__.startswith("quadriga.")
        source = (_BuiltIn if is_built_in else _Records)(data, fields_at(place))
    elif callable(data):
        source = _Function(data, fields_at(last_line_of(data)))
    else:
        raise TaskError(
            f"{place}: {label} is a {type(data).__name__}, which cannot be read at any position, "
            "as resuming needs. Pass a dict of arrays, a data set with __len__ and __getitem__ "
            "(for a DataLoader, its .dataset), or a function."
        )
    if source.size == 0:
        raise TaskError(f"{place}: {label} has no examples.")
    return source
