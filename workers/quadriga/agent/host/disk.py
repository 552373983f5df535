"""Tells whether the disk that holds the worker's home has room for a job."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

# Enough for the largest bundle, packed and unpacked.
MIN_FREE_BYTES = 128 * 2**20
# A small disk counts as full only once this share of it is left.
MIN_FREE_SHARE = 0.1

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def why_full(home: Path) -> str:
    """Says why the disk is full, or returns "". The text is stable, since a change is reported."""
    try:
        usage = shutil.disk_usage(home)
        needed_bytes = min(MIN_FREE_BYTES, usage.total * MIN_FREE_SHARE)
        if usage.free < needed_bytes:
            raise OSError(errno.ENOSPC, f"less than {needed_bytes / 2**20:.3g} MiB is free")
        # Only a write shows that a quota or the inodes are used up.
        with tempfile.TemporaryFile(dir=home, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        if error.errno in _NO_ROOM:
            return f"The disk that holds {home} is full ({error.strerror}). Free some space."
    return ""


def mentions_no_room(text: str) -> bool:
    """Reads a trainer's error as text, since XLA and TensorStore pass on no errno."""
    return any(os.strerror(number) in text for number in _NO_ROOM)
