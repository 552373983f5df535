"""Turns the state's dataclasses into JSON and back."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from quadriga.coordinator.model.entities import Job, Worker

T = TypeVar("T")

# These have a column or a table of their own.
_STORED_APART: dict[type, tuple[str, ...]] = {Job: ("spec", "attempts"), Worker: ("info",)}


def encode(record: object) -> str:
    return _ENCODER.encode(record)


def decode(cls: type[T], text: str, **stored_apart: object) -> T:
    return _build(cls, json.loads(text) | stored_apart)


def _build(cls: type[T], fields: dict[str, Any]) -> T:
    for name, convert in _converters(typing.cast(type, cls)).items():
        if fields.get(name) is not None:
            fields[name] = convert(fields[name])
    return cls(**fields)


@functools.cache
def _stored_fields(cls: type) -> list[str]:
    apart = _STORED_APART.get(cls, ())
    return [f.name for f in dataclasses.fields(cls) if f.init and f.name not in apart]


@functools.cache
def _converters(cls: type) -> dict[str, Callable[[Any], Any]]:
    """For the fields that hold a dataclass, perhaps optional or in a list."""
    converters: dict[str, Callable[[Any], Any]] = {}
    hints = typing.get_type_hints(cls)
    for name in _stored_fields(cls):
        origin = typing.get_origin(hints[name])
        inner = (
            typing.get_args(hints[name])[0] if origin in (list, types.UnionType) else hints[name]
        )
        if isinstance(inner, type) and dataclasses.is_dataclass(inner):
            converters[name] = functools.partial(_build_all if origin is list else _build, inner)
    return converters


def _build_all(cls: type[T], items: list[dict[str, Any]]) -> list[T]:
    return [_build(cls, fields) for fields in items]


def _plain(record: object) -> dict[str, Any]:
    cls: type = type(record)
    return {name: getattr(record, name) for name in _stored_fields(cls)}


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"), check_circular=False)
