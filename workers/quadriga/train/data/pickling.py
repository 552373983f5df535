"""Pickles a user's data code for a fresh process, with its open files and memory maps."""

import _thread
import contextlib
import io
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np

from quadriga.train.data.reachable import is_user_module

MOST_BYTES = 2**28
"""The limit on the pickle, of which every loader process holds a copy."""

_LOCK_MAKERS = {type(make()): make for make in (_thread.allocate_lock, threading.RLock)}


def dump(file: IO[bytes], *values: Any) -> None:
    """Writes one pickle for each value."""
    with contextlib.ExitStack() as registrations:
        # A user's modules are pickled whole: a new import would lack the globals that the task set.
        for module in _unregistered_user_modules():
            cloudpickle.register_pickle_by_value(module)
            registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        for value in values:
            _Pickler(_Bounded(file)).dump(value)
    file.flush()


class _Bounded:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        if self._file.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise ValueError(f"it holds over {MOST_BYTES >> 20} MiB outside of memory maps")
        return self._file.write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCK_MAKERS:
            return _LOCK_MAKERS[type(value)], ()
        if isinstance(value, io.FileIO | io.BufferedReader | io.TextIOWrapper) and (
            value.mode in ("r", "rb", "rt") and isinstance(value.name, str) and not value.closed
        ):
            text = {n: getattr(value, n) for n in ("encoding", "errors") if hasattr(value, n)}
            return _open_at, (Path(value.name).absolute(), value.mode, text, value.tell())
        if isinstance(value, np.ndarray) and (whole := memory_map_of(value)) is not None:
            offset = whole.offset + value.ctypes.data - whole.ctypes.data
            return _map, (whole.filename, value.shape, value.dtype, offset, value.strides)
        return super().reducer_override(value)


def memory_map_of(array: np.ndarray) -> np.memmap | None:
    """The mapped file that `array` is a view of, if it is one."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_of_file = isinstance(array, np.memmap) and array.filename and array.mode != "c"
    return array if is_of_file else None  # type: ignore[return-value]


def _unregistered_user_modules() -> list[ModuleType]:
    registered = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and name not in registered
        if str(vars(module).get("__file__")).endswith(".py") and is_user_module(vars(module))
    ]


def _open_at(path: Path, mode: str, text: dict[str, Any], position: int) -> IO[Any]:
    file = path.open(mode, **text)
    file.seek(position)
    return file


def _map(path: str, shape: Any, dtype: np.dtype, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)
