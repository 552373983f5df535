"""The memory that all of a command's processes have resident."""

import contextlib

import psutil

SAMPLE_SECONDS = 0.1


def resident_bytes(root: psutil.Process) -> int:
    """Mapped files count for the process that has most, since the others map the same libraries.

    The exact shares would take a walk through each page table, which slows the process down.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        sizes = [member.memory_info() for member in (root, *root.children(recursive=True))]
        mapped = [getattr(size, "shared", 0) for size in sizes]  # Only Linux tells.
        return int(sum(size.rss for size in sizes) - sum(mapped) + max(mapped))
    return 0
