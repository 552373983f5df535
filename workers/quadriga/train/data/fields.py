"""Turns a user's columns into arrays that the devices can hold, or says why it cannot."""

import decimal
import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.binding import LOSS_NAMES, parameter_names, unfilled
from quadriga.train.core.errors import TaskError

HostBatch = dict[str, np.ndarray]

_VALUES_SCANNED = 2**16
_VALUES_COMPARED = 1024
"""This is few enough that values spread at random seldom share a float32."""
_LARGE = 2.0**10
_WHOLE_NUMBERS_END = 2.0**24
_FLOAT64_NOISE = 1e-14


class Fields:
    """Picks the fields that a loss takes from one source's columns, and checks their values."""

    def __init__(self, subject: str, loss: Callable[..., Any]) -> None:
        self._subject = subject  # Each error message opens with it.
        self._named = frozenset(parameter_names(loss))
        self._required = frozenset(unfilled(loss, LOSS_NAMES))  # Filled by a field or the model.
        self.numeric_names: list[str] = []
        self.large_values: dict[str, dict[float, None]] = {}
        """The first distinct large values of each float64 field, as an ordered set."""
        self._scanned: dict[str, int] = {}

    def is_wanted(self, name: str) -> bool:
        return "batch" in self._named or name in self._named

    def refuse(self, problem: str) -> NoReturn:
        raise TaskError(f"{self._subject} {problem}")

    def numeric(self, columns: Mapping[str, Any]) -> HostBatch:
        """Returns the fields that the loss takes, as arrays. Others, like raw text, are dropped."""
        arrays = {}
        # If every parameter matches a column, one is the model's, and its column may hold anything.
        is_model_named = self._required <= columns.keys()
        for name, column in columns.items():
            if name in LOSS_NAMES:
                self.refuse(f"has a field {name!r}, a name that is reserved. Rename the field.")
            array = self._array(name, column)
            if array is not None and _is_numeric(array.dtype):
                arrays[name] = array
            elif array is not None and name in self._named and not is_model_named:
                self.refuse(_why_not_numeric(name, array))
        if not arrays:
            names = ", ".join(map(str, columns)) or "it"
            self.refuse(f"has no numeric field. Turn {names} into arrays of numbers.")
        self.numeric_names = list(arrays)
        self._check_lengths(arrays)
        # A loss that takes no field still needs one, to count the examples by.
        wanted = {name: array for name, array in arrays.items() if self.is_wanted(name)} or arrays
        self._check_order({name: columns[name] for name in wanted})
        for name, array in wanted.items():
            self._check_resolution(name, array)
        return wanted

    def narrowed(self, batch: HostBatch, *, copy: bool = False) -> HostBatch:
        """Converts to the 32-bit types that the devices use, and refuses values that overflow."""
        return {name: self._narrowed(name, array, copy) for name, array in batch.items()}

    def _narrowed(self, name: str, array: np.ndarray, copy: bool) -> np.ndarray:
        dtype = device_dtype(array.dtype)
        if dtype == array.dtype:
            return array.copy() if copy else array
        with np.errstate(over="ignore"):
            narrow = array.astype(dtype)
        if dtype.kind in "iu":
            lost, fix = narrow != array, "Map such values to smaller ids."
        else:
            lost, fix = np.isinf(narrow), "Scale the field, or take its logarithm."
            lost = lost & np.isfinite(array) if lost.any() else lost
        if lost.any():
            self.refuse(
                f"has {array[lost][0]} in the field {name!r}, which does not fit in 32 bits. {fix}"
            )
        return narrow

    def _array(self, name: str, column: Any) -> np.ndarray | None:
        if self.is_wanted(name) and _has_masked_values(column):
            self.refuse(
                f"has masked values in the field {name!r}, and the devices would get what lies "
                "under the mask. Use .filled(0), and pass the mask as a field of its own."
            )
        try:
            array = np.asarray(column)
        except ValueError:
            if self.is_wanted(name):
                self.refuse(_unequal(name))
            return None
        return _unboxed(array) if array.dtype == object and self.is_wanted(name) else array

    def _check_lengths(self, arrays: HostBatch) -> None:
        lengths = {name: len(array) if array.ndim else None for name, array in arrays.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            found = ", ".join(f"{name} has {n or 'no'} rows" for name, n in lengths.items())
            self.refuse(
                f"has fields of unequal length: {found}. Give every field one row per example, "
                "and keep constants in the loss or the model."
            )

    def _check_order(self, columns: Mapping[str, Any]) -> None:
        """Refuses columns that pandas would align by label, since rows are paired by position."""
        labels = [(name, c.index) for name, c in columns.items() if hasattr(c, "iloc")]
        for (name, index), (other, other_index) in itertools.pairwise(labels):
            if not index.equals(other_index) and index.isin(other_index).all():
                self.refuse(
                    f"has the rows of the pandas columns {name!r} and {other!r} in different "
                    "orders. Take both from one frame, or use .to_numpy() to pair them as they lie."
                )

    def _check_resolution(self, name: str, array: np.ndarray) -> None:
        """Refuses values that float32 would merge. To be cheap, it sees only the first values."""
        scanned = self._scanned.get(name, 0)
        is_narrowed = array.dtype.kind in "fc" and device_dtype(array.dtype) != array.dtype
        if not is_narrowed or scanned >= _VALUES_SCANNED:
            return
        values = array.flat[: _VALUES_SCANNED - scanned].real.astype(np.float64)
        self._scanned[name] = scanned + max(values.size, _VALUES_SCANNED // 64)
        large = values[(abs(values) >= _LARGE) & (abs(values) <= np.finfo(np.float32).max)]
        if not large.size:
            return
        seen = self.large_values.setdefault(name, {})
        seen.update(dict.fromkeys(large.tolist()))
        if pair := merged_in_float32(np.array(list(itertools.islice(seen, _VALUES_COMPARED)))):
            self.refuse(
                f"has {pair[0]!r} and {pair[1]!r} in the field {name!r}, which become one number "
                "in the devices' float32, as do many of its values. Subtract an offset, such as "
                "the first value. To accept the rounding, use .astype(np.float32)."
            )


def merged_in_float32(values: np.ndarray) -> tuple[float, float] | None:
    """Returns two values that become one in float32, if that is more than ordinary rounding.

    That is when a fifth of the values merge where float32 skips whole numbers, as timestamps do,
    or when smaller values all fall on one or two numbers.
    """
    values = np.unique(values)
    values = values[np.diff(values, prepend=-np.inf) > _FLOAT64_NOISE * abs(values)]
    huge = values[abs(values) >= _WHOLE_NUMBERS_END]
    for group, fewest_lost in ((huge, len(huge) / 5), (values, len(values) - 2)):
        (merged,) = np.nonzero(np.diff(group.astype(np.float32)) == 0)
        if merged.size >= max(fewest_lost, 1 if group is huge else 3):
            return float(group[merged[0]]), float(group[merged[0] + 1])
    return None


def device_dtype(dtype: np.dtype) -> np.dtype:
    widest = {"g": np.float64, "G": np.complex128}.get(dtype.char)
    native = dtype if dtype.isnative else dtype.newbyteorder()
    return np.dtype(jax.dtypes.canonicalize_dtype(widest or native))


def _is_numeric(dtype: np.dtype) -> bool:
    # NumPy counts timedelta64 among the integers.
    return dtype.kind in "biufc" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number))


def _has_masked_values(column: Any) -> bool:
    parts = column if isinstance(column, list | tuple) else [column]
    return any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts)


def _unboxed(array: np.ndarray) -> np.ndarray:
    """Converts an array of Python objects, if all of them are numbers or equal arrays."""
    if not array.size or isinstance(array.flat[0], str | bytes | Mapping):
        return array
    try:
        inner = np.asarray(array.tolist())
    except ValueError:
        return array
    if inner.dtype != object:
        return inner
    is_real = all(isinstance(value, numbers.Real | decimal.Decimal) for value in inner.flat)
    is_whole = all(isinstance(value, int) for value in inner.flat)  # And too large for int64.
    return inner.astype(np.float64) if is_real and not is_whole else inner


def _why_not_numeric(name: str, array: np.ndarray) -> str:
    if array.dtype.kind in "mM":
        since = name if array.dtype.kind == "m" else f"({name} - start)"
        return (
            f"has {array.dtype} in the field {name!r}, and the devices have no type for times. "
            f"Give numbers in a unit of your choice, such as {since} / np.timedelta64(1, 's')."
        )
    odd = next((value for value in array.flat if not isinstance(value, numbers.Number)), 0)
    if isinstance(odd, Mapping):
        return f"has a dict in the field {name!r}. Make each of its arrays a field of its own."
    if isinstance(odd, list | tuple | np.ndarray):
        return _unequal(name)
    if isinstance(odd, int):
        return f"has integers beyond 32 bits in the field {name!r}. Map them to smaller ids."
    if odd is None:
        return f"has None in the field {name!r}. Fill in the missing values, and add a mask."
    found = "text" if isinstance(odd, str | bytes) else f"a {type(odd).__name__}"
    return f"has {found} in the field {name!r}, which the loss takes. Turn it into numbers."


def _unequal(name: str) -> str:
    return (
        f"has examples of unequal length in the field {name!r}. Pad them to one length and add "
        "a mask."
    )
