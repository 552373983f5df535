"""Slurm sends its signals to all of a job's processes at once."""

import contextlib
import signal
from collections.abc import Iterator

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
"""The signals that `sbatch --signal` usually asks for, besides SIGTERM."""


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """A process that is started in this block inherits that those signals are blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, *WARNINGS))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
