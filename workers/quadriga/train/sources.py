"""The three kinds of data behind one way to read examples."""

import abc
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.binding import LOSS_NAMES, by_name, check_data_function, parameter_names
from quadriga.train.errors import TaskError, last_line_of
from quadriga.train.shuffle import Indices, shuffled_indices
from quadriga.train.task import Records, Task

HostBatch = dict[str, np.ndarray]


class Source(abc.ABC):
    """Examples by number."""

    size: int | None = None
    """None for a function, which never runs out."""

    wants: frozenset[str] = frozenset()
    """The names that `read` needs in its context."""

    is_in_arrays = False
    """Whether many steps' examples can be read at once, with no code of the user's."""

    def __init__(self, label: str, place: str, wanted_fields: frozenset[str] | None) -> None:
        self._label = label
        self._place = place
        self._wanted_fields = wanted_fields
        self.fields: list[str] = []
        """Every numeric field that was seen, wanted or not."""

    def training_indices(self, seed: int, start: int, count: int) -> Indices:
        """The examples at `count` positions from `start` of the training order."""
        if self.size is None:
            return np.arange(start, start + count)
        return shuffled_indices(self.size, seed, start, count)

    @abc.abstractmethod
    def read(self, indices: Indices, context: Mapping[str, Any]) -> HostBatch:
        """One row per index in each field."""

    def _numeric(self, columns: Mapping[str, Any]) -> HostBatch:
        """The fields that the loss can take. Others, such as raw text, are left behind."""
        arrays = {}
        for name, column in columns.items():
            if name in LOSS_NAMES:
                self._refuse(f"has a field {name!r}, a name that is reserved. Rename the field.")
            try:
                array = np.asarray(column)
            except ValueError:
                if self._is_wanted(name):
                    self._refuse(
                        f"has examples of unequal length in the field {name!r}. Pad them to one "
                        "length and add a mask."
                    )
                continue
            is_nested = array.size > 0 and isinstance(array.flat[0], Mapping)
            if is_nested and name in (self._wanted_fields or ()):
                self._refuse(
                    f"has a dict in the field {name!r}. Make each of its arrays a field of its own."
                )
            if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number):
                arrays[name] = array
        if not arrays:
            self._refuse(f"has no numeric field. Turn {', '.join(columns) or 'it'} into arrays.")
        self.fields = list(arrays)
        self._check_lengths(arrays)
        # A loss that takes no field still needs one, to count the examples by.
        return {name: a for name, a in arrays.items() if self._is_wanted(name)} or arrays

    def _narrowed(self, batch: HostBatch) -> HostBatch:
        """In the 32-bit types that the devices use."""
        narrowed = {}
        for name, array in batch.items():
            narrow = narrowed[name] = array.astype(
                jax.dtypes.canonicalize_dtype(array.dtype), copy=False
            )
            if array.dtype.kind in "iu" and narrow is not array and (narrow != array).any():
                self._refuse(
                    f"has {array[narrow != array][0]} in the field {name!r}, which does not fit "
                    "in 32 bits. Map such values to smaller ids."
                )
        return narrowed

    def _check_lengths(self, arrays: HostBatch) -> None:
        lengths = {name: len(array) if array.ndim else None for name, array in arrays.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            found = ", ".join(f"{name} has {n or 'no'} rows" for name, n in lengths.items())
            self._refuse(
                f"has fields of unequal length: {found}. Give every field one row per example, "
                "and keep constants in the loss or the model."
            )

    def _is_wanted(self, name: str) -> bool:
        return self._wanted_fields is None or name in self._wanted_fields

    def _refuse(self, problem: str) -> NoReturn:
        raise TaskError(f"{self._place}: {self._label} {problem}")


class _Arrays(Source):
    is_in_arrays = True

    def __init__(self, columns: Mapping[str, Any], *options: Any) -> None:
        super().__init__(*options)
        for name, column in columns.items():
            if _is_data_set(column):
                self._refuse(f"holds data sets, not arrays. Choose one, as in splits[{name!r}].")
        self._arrays = self._numeric(columns)
        self.size = len(next(iter(self._arrays.values())))

    def read(self, indices: Indices, context: Mapping[str, Any]) -> HostBatch:
        return self._narrowed({name: array[indices] for name, array in self._arrays.items()})


class _Records(Source):
    def __init__(self, records: Records, *options: Any) -> None:
        super().__init__(*options)
        self._records = records
        self.size = len(records)
        if self.size == sys.maxsize:  # Grain's length for a data set that repeats for ever.
            self._refuse("has no end. Remove .repeat(): Quadriga repeats and shuffles the epochs.")

    def read(self, indices: Indices, context: Mapping[str, Any]) -> HostBatch:
        rows = self._rows(indices.tolist())
        if isinstance(rows, Mapping):
            return self._narrowed(self._numeric(rows))
        for index, row in zip(indices, rows, strict=True):
            if row is None:
                self._refuse(
                    f"gives None for example {index}, as a lazy .filter() does for those that it "
                    "drops. Filter beforehand, or keep the example and give it a weight of 0."
                )
            if not isinstance(row, Mapping):
                self._refuse(
                    f"gives a {type(row).__name__} for example {index}. Make each example a dict, "
                    "such as {'x': x, 'y': y}, so that the loss can name its fields."
                )
            if row.keys() != rows[0].keys():
                self._refuse(
                    f"has the fields {', '.join(rows[0])} in example {indices[0]}, but "
                    f"{', '.join(row)} in example {index}. Give all examples the same fields."
                )
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return self._narrowed(self._numeric(columns))

    def _rows(self, indices: list[int]) -> Sequence[Any] | Mapping[str, Any]:
        # PyTorch's convention for a batched read. It gives examples, or else whole columns.
        read_many = getattr(self._records, "__getitems__", None)
        return read_many(indices) if read_many else [self._records[index] for index in indices]


class _Function(Source):
    def __init__(self, function: Callable[..., Any], *options: Any) -> None:
        super().__init__(*options)
        check_data_function(function)
        self._place = last_line_of(function)
        self._call = by_name(function)
        self.wants = frozenset(parameter_names(function))

    def read(self, indices: Indices, context: Mapping[str, Any]) -> HostBatch:
        columns = self._call({**context, "indices": indices})
        if not isinstance(columns, Mapping):
            self._refuse(f"returns a {type(columns).__name__}. Return a dict of arrays.")
        batch = self._numeric(columns)
        rows = len(next(iter(batch.values())))
        if rows != len(indices):
            self._refuse(
                f"returns {rows} examples for a microbatch of {len(indices)}. Take the parameter "
                "`indices`, and return len(indices) examples."
            )
        return self._narrowed(batch)


def _is_data_set(column: Any) -> bool:
    """Whether it reads batches of rows, as the splits of a Hugging Face DatasetDict do."""
    return hasattr(column, "__getitems__")


def open_source(task: Task, label: Literal["train_data", "eval_data"], seed: int) -> Source:
    """The task's loss decides which fields are read."""
    data, place = getattr(task, label), task.defined_at
    names = frozenset(parameter_names(task.loss))
    options = (label, place, None if "batch" in names else names)
    source: Source
    if isinstance(data, Mapping):
        source = _Arrays(data, *options)
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        source = _Records(data, *options)
    elif callable(data):
        source = _Function(data, *options)
    else:
        raise TaskError(
            f"{place}: {label} is a {type(data).__name__}, which cannot be read at any position, "
            "as resuming needs. Pass a dict of arrays, a data set with __len__ and __getitem__ "
            "(for a DataLoader, its .dataset), or a function."
        )
    if source.size == 0:
        raise TaskError(f"{place}: {label} has no examples.")
    return source
