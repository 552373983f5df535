"""Tells a folder on a disk from the same path on that disk's empty mount point."""

import os
from pathlib import Path

import psutil

FSTAB = Path("/etc/fstab")


def check_mounted(folder: Path) -> None:
    """Keeps a new job, which has no claim to look for yet, from writing to an empty mount point."""
    if not os.access(FSTAB, os.R_OK):
        return
    entries = (line.partition("#")[0].split() for line in FSTAB.read_text().splitlines())
    for _, point, _, options, *_ in (entry for entry in entries if len(entry) >= 4):
        is_above = folder.resolve().is_relative_to(point)
        if is_above and "noauto" not in options.split(",") and not _is_mounted(Path(point)):
            raise OSError(f"{FSTAB} lists {point}, and nothing is mounted there.")


def _is_mounted(point: Path) -> bool:
    # os.path.ismount misses a folder that is bound to another place on its own disk.
    return point in {Path("/"), *(Path(disk.mountpoint) for disk in psutil.disk_partitions(True))}
