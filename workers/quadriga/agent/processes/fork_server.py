"""Forks trainers from a process whose imports are done. `fork_client` is the agent's end.

A request is a trainer's mark and three descriptors: the socket for its job, the pipe for its
output, and a socket that is told its process id and, later, its exit status. This runs on Linux.
"""

import ctypes
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NoReturn

from quadriga.wire.parent import MARK_VARIABLE

FLAG = "--fork-server"
STARTED, ENDED = b"started ", b"ended "
MESSAGE_BYTES = 256
CANNOT_FORK = os.EX_UNAVAILABLE
"""The exit status of a server whose imports have started a thread, which a fork would lack."""


def serve(descriptor: int, imports_began_ns: int) -> int:
    """Returns only in a new trainer, with the descriptor of the socket for its job.

    It retires once the installed code has changed, so a fork runs what a new process would.
    """
    if has_lasting_threads():
        os._exit(CANNOT_FORK)
    installed, imports = _change_times(), range(imports_began_ns, time.time_ns())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps this process's children.
    with socket.socket(fileno=descriptor) as requests:
        is_current = not any(changed in imports for changed in installed.values())
        while is_current:
            mark, given, _, _ = socket.recv_fds(requests, MESSAGE_BYTES, 3)
            is_current = bool(mark) and _change_times() == installed
            if is_current and os.fork() == 0:
                requests.close()
                return _start_trainer(mark, *given)
            for one in given:
                os.close(one)
    with suppress(ChildProcessError):  # Its trainers stay among the agent's descendants.
        os.wait()
    os._exit(0)


def _start_trainer(mark: bytes, job: int, output: int, report: int) -> int:
    """Each trainer has a parent of its own to wait for it, so it survives the server."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # If a SIGTERM to every process ended this parent, the agent would kill a trainer that saves.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        os.close(job)
        os.close(output)
        _report_end(pid, report)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _replace_mark(mark)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.close(output)
    if random := sys.modules.get("numpy.random"):  # Python reseeds only its own generator.
        random.seed()
    os.write(report, STARTED + b"%d" % os.getpid())
    os.close(report)
    return job


def _report_end(pid: int, report: int) -> NoReturn:
    with suppress(OSError):
        os.write(report, ENDED + b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _replace_mark(mark: bytes) -> None:
    """/proc shows the environment that the server began with, so the mark is changed in place."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(mark) == len(os.environ[MARK_VARIABLE])
    ctypes.memmove(getenv(MARK_VARIABLE.encode()), mark, len(mark))
    os.environ[MARK_VARIABLE] = mark.decode()


def has_lasting_threads() -> bool:
    """Forks once first, since NumPy's OpenBLAS ends its threads for that and starts them later."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) > 1  # noqa: PTH208


def _change_times() -> dict[str, int]:
    """Of the imported files, and of the folders in which a new package would appear."""
    modules = list(sys.modules.values())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    times = {}
    for path in filter(None, [*sys.path, *files]):
        with suppress(OSError):
            times[path] = os.stat(path).st_ctime_ns  # noqa: PTH116
    return times
