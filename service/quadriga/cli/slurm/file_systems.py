"""Tells a node's own disks from those that it may share with others."""

from pathlib import Path

import psutil

_LOCAL_TYPES = ("btrfs", "ext2", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs")


def is_node_local(path: Path) -> bool:
    """A node may still export such a disk, so this alone never refuses a home."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    nearest = next((folder for folder in (path, *path.parents) if folder in types), None)
    return nearest is not None and types[nearest] in _LOCAL_TYPES
