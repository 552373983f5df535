"""Finds the objects that a user's data set or function can reach, such as its generators."""

import collections
import contextlib
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_MOST_OBJECTS = 100_000
_MOST_ITEMS = 1_000
"""The limit for one list or dict. A longer one holds examples, not the parts of a pipeline."""

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic)
# Grain sets these generators' counters itself, and needs their keys left alone.
_SELF_SEEDING = ("RngPool",)

_Named = Iterable[tuple[object, Any]]
_Filter = Callable[[Mapping[str, Any]], bool]
"""Says, from a module's globals, whether to search that module."""


def reachable_from(root: Any, *, in_libraries: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields each object once, nearest first, with a path that is the same in every process.

    The globals and class attributes of installed packages count only `in_libraries`.
    """
    is_searched = _is_outside_standard_library if in_libraries else is_user_module
    queue, seen = collections.deque([("", root)]), {id(root): root}
    while queue:
        path, value = queue.popleft()
        yield path, value
        for name, part in references(value, is_searched) if len(seen) < _MOST_OBJECTS else ():
            if not issubclass(type(part), _PLAIN) and id(part) not in seen:
                seen[id(part)] = part
                queue.append((f"{path}/{name}", part))


def references(value: Any, is_searched: _Filter) -> _Named:
    """Lists what `value` refers to. None of its code runs, so a lazy property stays untouched."""
    kind = type(value)
    if kind is types.FunctionType:
        return [*_used_by(value, is_searched), *vars(value).items()]
    if kind is types.MethodType:
        return [("self", value.__self__), ("function", value.__func__)]
    if kind is types.BuiltinMethodType:
        return [("self", value.__self__)]
    if issubclass(kind, functools.partial):
        return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
    if issubclass(kind, staticmethod | classmethod):
        return [("function", value.__func__)]
    if kind is property:
        return [("function", value.fget)]
    if issubclass(kind, types.ModuleType):
        return list(vars(value).items()) if is_searched(vars(value)) else ()
    if issubclass(kind, type):
        home = getattr(sys.modules.get(value.__module__), "__dict__", {})
        return [*vars(value).items(), *enumerate(value.__bases__)] if is_searched(home) else ()
    return () if kind.__name__ in _SELF_SEEDING else [*_items(value), *_attributes(value)]


def is_user_module(names: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a notebook or a user's file, and not of a library."""
    module, file = names.get("__name__") or "", names.get("__file__")
    if module.startswith("quadriga.") or module in sys.builtin_module_names:
        return False
    if not isinstance(file, str):
        return names.get("__spec__") is None
    return "-packages" not in file and not file.startswith(_STANDARD_LIBRARY)


def _is_outside_standard_library(names: Mapping[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] not in sys.stdlib_module_names


def _used_by(function: types.FunctionType, is_searched: _Filter) -> Iterator[tuple[object, Any]]:
    code, names = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    if is_searched(names):
        yield from ((name, names[name]) for name in _global_names(code) if name in names)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _items(value: Any) -> _Named:
    for kind in (list, tuple):
        if issubclass(type(value), kind):
            return enumerate(itertools.islice(kind.__iter__(value), _MOST_ITEMS))
    if issubclass(type(value), dict):
        items = enumerate(list(itertools.islice(dict.items(value), _MOST_ITEMS)))
        return [(key if type(key) is str else number, item) for number, (key, item) in items]
    return ()


def _attributes(value: Any) -> Iterator[tuple[object, Any]]:
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)
    yield "class", type(value)
