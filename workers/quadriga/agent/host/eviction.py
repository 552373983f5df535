"""Keeps a cache's folder within its size, by removing the files used longest ago."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from quadriga.agent.host.home import USERS

MAX_COMPILE_CACHE_BYTES = 10 * 2**30
# No write takes this long, so the writer of an older partial file was killed.
ABANDONED_SECONDS = 600


def trim_compile_cache(folder: Path, max_bytes: int = MAX_COMPILE_CACHE_BYTES) -> None:
    """Replaces JAX's own size limit, which takes a lock among hosts for each program it loads."""
    try:
        users = list((folder / USERS).iterdir())
    except OSError:
        users = []
    trim([folder, *users], "*-cache", max_bytes)


def trim(folders: Sequence[Path], pattern: str, max_bytes: int) -> None:
    """Removes the least recently used files. Errors are ignored, as hosts may share the folder."""
    for file in _matching(folders, "*.partial"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                file.unlink()
    files = []
    for file in _matching(folders, pattern):
        with suppress(OSError):
            status = file.stat()
            files.append((max(status.st_atime_ns, status.st_mtime_ns), status.st_size, file))
    kept_bytes = 0
    for _last_use, size, file in sorted(files, reverse=True):
        kept_bytes += size
        if kept_bytes > max_bytes or not size:
            with suppress(OSError):
                file.unlink()


def _matching(folders: Sequence[Path], pattern: str) -> Iterator[Path]:
    for folder in folders:
        with suppress(OSError):
            yield from folder.glob(pattern)
