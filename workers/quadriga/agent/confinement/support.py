"""Finds out how far this host lets a worker confine its trainers, and says what is lacking."""

import errno
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quadriga.agent.confinement import landlock, privileges
from quadriga.agent.confinement.request import SHARED_MEMORY

_UNCONFINED = "Jobs are not confined"
_NO_LANDLOCK = {
    errno.ENOSYS: "Landlock needs Linux 5.13, and a container that permits its calls",
    errno.EOPNOTSUPP: "Landlock is off. Add it to the kernel's lsm= option",
    errno.EPERM: "a seccomp filter forbids Landlock's calls",
}
_UNTIL_ABI = {
    landlock.TRUNCATE_ABI: "truncate others' files",
    landlock.SCOPES_ABI: "signal other processes",
    landlock.SOCKETS_ABI: "call services through Unix sockets",
}


@dataclass(frozen=True)
class Support:
    abi: int = 0
    """0 if trainers are not confined."""
    has_own_mounts: bool = False
    gap: str = ""
    """What this host cannot keep jobs from doing, as sentences."""


TURNED_OFF = Support(gap=f"{_UNCONFINED}: the worker has --unconfined.")


def find_support(used_paths: Iterable[Path]) -> Support:
    """A /dev/shm of the trainer's own would cover those of `used_paths` that are in the host's."""
    if sys.platform != "linux":
        return Support(gap=f"{_UNCONFINED}: only Linux has Landlock.")
    try:
        abi = landlock.abi()
    except OSError as error:
        return Support(gap=f"{_UNCONFINED}: {_NO_LANDLOCK.get(error.errno or 0, error)}.")
    if any(path.is_relative_to(SHARED_MEMORY) for path in used_paths):
        return partial_support(abi, "the worker's options name it")
    probe = subprocess.run(
        [sys.executable, "-P", "-m", privileges.__name__], capture_output=True, check=False
    )
    why = "the worker may make no mount namespace" if probe.returncode else ""
    return partial_support(abi, why)


def partial_support(abi: int, why_memory_is_shared: str) -> Support:
    gaps = []
    if allowed := [action for first, action in _UNTIL_ABI.items() if abi < first]:
        gaps.append(f"With Landlock ABI {abi}, jobs can {', '.join(allowed)}.")
    if why_memory_is_shared:
        gaps.append(f"Jobs share {SHARED_MEMORY}: {why_memory_is_shared}.")
    return Support(abi, not why_memory_is_shared, " ".join(gaps))
