"""Calls the C library for what Python's `os` lacks."""

import ctypes
import os

_LIBRARY = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Raises OSError. Integers are passed at full width, as `syscall` and `prctl` need."""
    widened = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    if (result := int(getattr(_LIBRARY, name)(*widened))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
