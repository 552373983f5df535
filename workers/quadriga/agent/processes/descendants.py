"""Finds and kills all that a trainer started.

Most of it is in the trainer's process group. What has left the group, as a daemon does, still
carries a mark in the environment that it inherited.
"""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

MARK_VARIABLE = "QUADRIGA_LINEAGE"
KILL_TIMEOUT_SECONDS = 10
POLL_SECONDS = 0.005
# The boot time is known only to the second.
START_TIME_SLACK_SECONDS = 2.0


def start_time(process: psutil.Process) -> float:
    """In seconds since the boot, which mean the same after the clock has been set."""
    return process.create_time() - psutil.boot_time()


def kill_group(group_id: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGKILL)


def kill_descendants(group_ids: Iterable[int], mark_prefix: str, started_after: float) -> None:
    """Returns once no marked process is left, or when one has outlived SIGKILL for long."""
    for group_id in group_ids:
        kill_group(group_id)
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while (marked := _marked(mark_prefix, started_after)) and time.monotonic() < deadline:
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(POLL_SECONDS)


def _marked(mark_prefix: str, started_after: float) -> list[psutil.Process]:
    marked = []
    earliest = psutil.boot_time() + started_after
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() < earliest:
                continue
            if process.environ().get(MARK_VARIABLE, "").startswith(mark_prefix):
                marked.append(process)
    return marked
