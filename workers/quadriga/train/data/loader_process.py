"""Loader processes read a slow source in parallel, each with a copy of the user's data code."""

import contextlib
import fcntl
import functools
import gc
import mmap
import os
import pickle
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

import jax

from quadriga.train.data import pickling
from quadriga.train.data.read_lock import READ_LOCK

Read = Callable[[Any], Any]

_DESCRIPTORS = Path("/proc/self/fd")
_ORPHAN_POLL_SECONDS = 0.2
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_default_matmul_precision",
)
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[4:]
from quadriga.train.data.loader_process import main
main(*map(int, sys.argv[1:4]))
"""


class LoaderError(Exception):
    """A loader process gave no batch. The trainer's own process may still be able to."""


class LoaderDiedError(LoaderError):
    """A loader process died during a read, which may have been the cause."""


class LoaderProcess:
    """The handle of a loader process. One thread calls `read` and `close`; any may call `kill`."""

    def __init__(self, pid: int, link: Connection, wait: Callable[[], int]) -> None:
        self._pid, self._link, self._wait = pid, link, wait
        self._status: int | None = None
        self._reaping = threading.Lock()

    def read(self, item: Any, timeout_seconds: float) -> Any:
        is_reading = False
        try:
            self._link.send(item)
            is_reading = True
            if not self._link.poll(timeout_seconds):
                raise LoaderError(f"it gave no answer in {timeout_seconds:.0f} s")
            result, failure = self._link.recv()
        except (EOFError, OSError):
            status = self.kill()
            how = f"of signal {-status}" if status < 0 else f"with status {status}"
            # Slurm and systemd send SIGTERM to every process, and the trainer must go on to save.
            is_suspect = is_reading and status != -signal.SIGTERM
            raise (LoaderDiedError if is_suspect else LoaderError)(f"it died {how}") from None
        if failure:
            raise LoaderError(failure)
        return result

    def kill(self) -> int:
        """Ends the process, and returns its exit status, or minus the signal that ended it."""
        with self._reaping:
            if self._status is None:
                self._status = 0
                # Something else in a notebook may have reaped it.
                with contextlib.suppress(ProcessLookupError, ChildProcessError):
                    os.kill(self._pid, signal.SIGKILL)
                    self._status = self._wait()
            return self._status

    def close(self) -> None:
        self.kill()
        self._link.close()


def forked(read: Read, count: int) -> Iterator[LoaderProcess]:
    """Forks this process. The children start at once and share its memory, but cannot run JAX."""
    parent = os.getpid()
    for _ in range(count):
        ours, theirs = Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        with theirs, READ_LOCK.acquire(), warnings.catch_warnings():
            # JAX and Python warn of deadlocks. The child avoids JAX, and is replaced if stuck.
            warnings.filterwarnings("ignore", message=".*fork")
            offsets = _file_offsets()
            if not (pid := os.fork()):
                _serve_after_fork(read, theirs, parent, offsets)
        yield LoaderProcess(pid, ours, functools.partial(_exit_status, pid))


def spawned(read: Read, count: int) -> Iterator[LoaderProcess]:
    """Starts fresh interpreters, with JAX on the CPU. That takes seconds."""
    with tempfile.TemporaryFile() as file:
        with READ_LOCK.acquire():
            pickling.dump(file, {name: jax.config.values[name] for name in _JAX_SETTINGS}, read)
        for _ in range(count):
            ours, theirs = Pipe()
            with theirs:
                shared = theirs.fileno(), file.fileno()
                child = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *map(str, (*shared, os.getpid(), *sys.path))],
                    env=os.environ | {"JAX_PLATFORMS": "cpu"},
                    stdin=subprocess.DEVNULL,
                    pass_fds=shared,
                )
            yield LoaderProcess(child.pid, ours, child.wait)


def main(link: int, file: int, parent: int) -> NoReturn:
    _end_with(parent)

    @functools.cache
    def load() -> Any:
        with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as pickles:
            for name, value in pickle.load(pickles).items():
                jax.config.update(name, value)
            read = pickle.load(pickles)
        use_one_torch_thread()
        return read

    _serve(lambda item: load()(item), Connection(link))


def use_one_torch_thread() -> None:
    """Turns off PyTorch's thread pool, which hangs after a fork, and whose size changes sums."""
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def _serve_after_fork(
    read: Read, link: Connection, parent: int, offsets: dict[int, int]
) -> NoReturn:
    try:
        gc.freeze()  # Collecting the trainer's garbage would free its buffers and connections.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _unshare_descriptors(link, offsets)
        _end_with(parent)
        use_one_torch_thread()
        # JAX's threads do not survive a fork, so a call would hang. Inside a trace it raises.
        with jax.transfer_guard("disallow_explicit"):
            jax.eval_shape(lambda: _serve(read, link))
    finally:
        os._exit(1)


def _serve(read: Read, link: Connection) -> NoReturn:
    answer: tuple[Any, str | None]
    try:
        while True:
            item = link.recv()
            try:
                answer = read(item), None
            except BaseException as error:
                answer = None, f"{type(error).__name__}: {error}".partition("\n")[0]
            sys.stdout.flush()
            sys.stderr.flush()
            link.send(answer)
    finally:
        os._exit(1)


def _end_with(parent: int) -> None:
    """Makes this process exit once the trainer is gone, even if a read is stuck."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_ORPHAN_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _exit_status(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _descriptors() -> Iterator[tuple[int, int]]:
    """Yields each open file descriptor, with its mode."""
    for number in [int(path.name) for path in _DESCRIPTORS.iterdir()]:
        with contextlib.suppress(OSError):  # It has been closed since.
            yield number, os.fstat(number).st_mode


def _file_offsets() -> dict[int, int]:
    """Records the open files' positions before a fork, since the trainer's reads will move them."""
    offsets = {}
    for number, mode in _descriptors():
        if stat.S_ISREG(mode) or stat.S_ISBLK(mode):
            with contextlib.suppress(OSError):
                offsets[number] = os.lseek(number, 0, os.SEEK_CUR)
    return offsets


def _unshare_descriptors(link: Connection, offsets: dict[int, int]) -> None:
    """Gives this process its own position in each open file, and cuts it off from connections.

    Two processes on one connection would get each other's answers. Code that cannot connect anew
    fails here instead, as does a write to a file that is also read.
    """
    kept = {1, 2, link.fileno()}
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError, ValueError):
            kept.add(stream.fileno())
    inherited = [(number, mode) for number, mode in _descriptors() if number not in kept]
    with socket.socket(socket.AF_UNIX) as unconnected:
        for number, mode in inherited:
            is_log = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if stat.S_ISCHR(mode) or stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and is_log):
                continue
            if number not in offsets or not _reopen(number, offsets[number]):
                os.dup2(unconnected.fileno(), number, inheritable=False)


def _reopen(number: int, offset: int) -> bool:
    try:
        with (_DESCRIPTORS / str(number)).open("rb", buffering=0) as own:
            own.seek(offset)
            os.dup2(own.fileno(), number, inheritable=False)
    except OSError:
        return False
    return True
