"""Reads plain dicts into dataclasses, with errors that name the key and the fix.

msgspec.convert cannot serve here. It ignores a dataclass's unknown keys, and its errors give the
key only within their text, without the value or a mapping's key, so none could suggest a fix.
"""

import dataclasses
import functools
import math
import re
import reprlib
import types
import typing
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypeVar

from quadriga.wire.errors import InputError, suggest

T = TypeVar("T")

# NUL cannot enter an environment, nor half a surrogate pair a protobuf message.
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Limits a number, as `Annotated[int, Bounds(at_least=1)]`."""

    at_least: float = -math.inf
    above: float = -math.inf
    below: float = math.inf

    def check(self, value: float, key: str) -> None:
        if value < self.at_least:
            raise InputError(f"{key} is {value}. It must be at least {self.at_least:,}.")
        if value <= self.above:
            raise InputError(f"{key} is {value}. It must be above {self.above:,}.")
        if value >= self.below:
            raise InputError(f"{key} is {value}. It must be below {self.below:,}.")


def read(cls: type[T], raw: object, prefix: str = "") -> T:
    """Builds the dataclass `cls` from a mapping. A key set to None takes its default."""
    hints = _hints(typing.cast(type, cls))
    if not isinstance(raw, Mapping):
        where = prefix.removesuffix(".") or "The job"
        raise _wrong_type(where, raw, f"a mapping with keys such as {next(iter(hints))}")
    for key in raw:
        if key not in hints:
            raise InputError(f"Unknown key {prefix + str(key)!r}. {_advice(str(key), hints)}")
    values = {
        key: _convert(hints[key], value, prefix + key)
        for key, value in raw.items()
        if value is not None
    }
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in values:
            raise InputError(f"The key {prefix + field.name!r} is required.")
    return cls(**values)


def leaf_type(cls: type, path: Iterable[str]) -> object:
    """Returns the type of the value, or of each item, under these keys. Any means unknown."""
    hint: Any = cls
    for key in path:
        if typing.get_origin(hint) is dict:
            hint = typing.get_args(hint)[1]
        elif dataclasses.is_dataclass(hint := _unwrapped(hint)):
            hint = _hints(typing.cast(type, hint)).get(key, Any)
        else:
            return Any
    return _unwrapped(hint)


def check_path(cls: type, path: Iterable[str]) -> None:
    """Raises InputError unless these keys lead to a value."""
    hint: Any = cls
    prefix = ""
    for key in path:
        if typing.get_origin(hint) is dict:
            hint = typing.get_args(hint)[1]
        elif dataclasses.is_dataclass(hint := _unwrapped(hint)):
            if key not in (hints := _hints(typing.cast(type, hint))):
                raise InputError(f"Unknown key {prefix + key!r}. {_advice(key, hints)}")
            hint = hints[key]
        elif hint is not Any:
            raise InputError(f"{prefix.removesuffix('.')} has no keys, and so no {key!r}.")
        prefix += f"{key}."


def with_value(keys: object, path: tuple[str, ...], value: object, depth: int = 0) -> object:
    """Returns a copy of nested mappings that has `value` under the keys `path`."""
    if depth == len(path):
        return value
    keys = {} if keys is None else keys
    if not isinstance(keys, Mapping):
        holder = ".".join(path[:depth]) or "the job"
        raise InputError(f"Cannot set {'.'.join(path)}, since {holder} is not a mapping.")
    return {**keys, path[depth]: with_value(keys.get(path[depth]), path, value, depth + 1)}


def _unwrapped(hint: Any) -> Any:
    while typing.get_origin(hint) in (types.UnionType, typing.Union, Annotated, tuple):
        hint = typing.get_args(hint)[0]
    return hint


@functools.cache
def _hints(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def _advice(key: str, hints: Mapping[str, Any]) -> str:
    for section, hint in hints.items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and key in _hints(hint):
            return f"Did you mean '{section}.{key}'?"
    return suggest(key, hints)


def _convert(hint: Any, value: object, key: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _convert(arguments[0], value, key)
    if origin is Annotated:
        number = _convert(arguments[0], value, key)
        arguments[1].check(number, key)
        return number
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{key} cannot be {value!r}. {suggest(str(value), arguments)}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(arguments[0], item, key) for item in items)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise _wrong_type(key, value, "a mapping, such as {name: value}")
        return {
            _scalar(str, str(name), f"A key of {key}"): _convert(arguments[1], v, f"{key}.{name}")
            for name, v in value.items()
        }
    if dataclasses.is_dataclass(hint):
        return read(typing.cast(type, hint), value, f"{key}.")
    return value if hint is Any else _scalar(hint, value, key)


def _scalar(hint: type, value: object, key: str) -> object:
    if hint is bool:
        if not isinstance(value, bool):
            raise _wrong_type(key, value, "true or false")
        return value
    number = typing.cast(float, value)
    is_number = isinstance(value, Real) and not isinstance(value, bool) and _fits_a_float(number)
    if hint is str:
        if isinstance(value, str) and not _NOT_TEXT.search(value):
            return value
        if is_number and isinstance(value, Integral):
            return str(value)
        raise _wrong_type(key, value, "text (put it in quotes)")
    if not is_number or (hint is int and number != int(number)):
        raise _wrong_type(key, value, "a whole number" if hint is int else "a number")
    return hint(number)


def _fits_a_float(number: float) -> bool:
    try:
        return math.isfinite(number)
    except OverflowError:
        return False


def _wrong_type(key: str, value: object, wanted: str) -> InputError:
    return InputError(f"{key} must be {wanted}, not {reprlib.repr(value)}.")
