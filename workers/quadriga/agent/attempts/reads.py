"""Reports which files of its working directory a trainer opens.

`quadriga run` needs that to tell an edit that changes the job from one that does not. inotify sees
every process and every C library, and the agent still hears of it when the trainer is killed.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import logging
import os
import struct
import sys
import termios
from collections.abc import Callable, Iterator
from pathlib import Path

from quadriga.v1.trainer_pb2 import FilesRead, TrainerEvent
from quadriga.wire.bundles.read_sets import EVERYTHING, entry_for

# From <sys/inotify.h>. A file that is renamed may be opened under its new name.
_IN_OPEN, _IN_MOVED_FROM, _IN_Q_OVERFLOW, _IN_ISDIR = 0x20, 0x40, 0x4000, 0x4000_0000
_EVENT = struct.Struct("iIII")

log = logging.getLogger(__name__)


class ReadWatcher:
    """Reports opened files as events. If it cannot watch, it reports every file as read."""

    def __init__(self, folder: Path, record: Callable[[TrainerEvent], None]) -> None:
        self._record = record
        self._resources = contextlib.ExitStack()
        self._unread: set[str] = set()
        self._prefixes: dict[int, str] = {}
        try:
            self._watch(folder)
        except OSError as error:
            log.info("Every file of the job counts as read: %s", error)
            self._report([EVERYTHING])
        else:
            self._report([])

    def close(self) -> None:
        """Reports the remaining reads. Call it once the trainer has exited."""
        self._resources.close()

    def _watch(self, folder: Path) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has inotify")
        folders = {"": folder}
        for path in folder.rglob("*"):
            name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
            self._unread.add(name)
            if name.endswith("/"):
                folders[name] = path
        libc = ctypes.CDLL(None, use_errno=True)
        inotify = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._resources.callback(os.close, inotify)
        for prefix, path in folders.items():
            watch = libc.inotify_add_watch(inotify, bytes(path), _IN_OPEN | _IN_MOVED_FROM)
            self._prefixes[_checked(watch)] = prefix
        # The kernel queues the event before the trainer's open() returns, so it is reported no
        # later than any step or checkpoint that depends on the file.
        loop = asyncio.get_running_loop()
        loop.add_reader(inotify, self._take_events, inotify)
        self._resources.callback(loop.remove_reader, inotify)
        self._resources.callback(self._take_events, inotify)

    def _take_events(self, inotify: int) -> None:
        (size,) = struct.unpack("i", fcntl.ioctl(inotify, termios.FIONREAD, bytes(4)))
        opened = set(self._names(os.read(inotify, size) if size else b""))
        if EVERYTHING in opened:
            self._report([EVERYTHING])
        elif first_time := opened & self._unread:
            self._unread -= first_time
            self._report(sorted(first_time))

    def _names(self, events: bytes) -> Iterator[str]:
        offset = 0
        while offset < len(events):
            watch, mask, _, size = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + size
            if mask & _IN_Q_OVERFLOW or (mask & _IN_MOVED_FROM and mask & _IN_ISDIR):
                yield EVERYTHING
            elif name := os.fsdecode(events[offset - size : offset].rstrip(b"\0")):
                yield self._prefixes[watch] + name + "/" * bool(mask & _IN_ISDIR)

    def _report(self, names: list[str]) -> None:
        self._record(TrainerEvent(files_read=FilesRead(paths=map(entry_for, names))))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
