"""Gives a job in a copied home checkpoints of its own, in place of those it shares."""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

import grpc

from quadriga.coordinator.api.checkpoint_removal import attempt_number, file_system
from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.model.entities import Job
from quadriga.wire.security.homes import PRIVATE_FOLDER


async def make(job: Job, checkpoint_root: str) -> str:
    """Copies the job's checkpoints and returns their new location. The old one is only read."""
    source, target = job.checkpoint_location, f"{checkpoint_root}/{job.id}-{secrets.token_hex(3)}"
    try:
        await asyncio.to_thread(
            _copy, source, target, len(job.attempts), bool(job.training.checkpoint)
        )
    except Exception as error:  # Each kind of bucket has errors of its own.
        await discard(target)
        raise StatusError(
            grpc.StatusCode.FAILED_PRECONDITION,
            "CHECKPOINTS_NOT_COPIED",
            f"This home is a copy, so job {job.id} needs checkpoints of its own, and those in "
            f"{source} cannot be copied to {target}: {error}. Mend that and try again, or resume "
            "the job in the original home.",
        ) from None
    return target


async def discard(location: str) -> None:
    with contextlib.suppress(Exception):  # No job knows of it, so at worst it takes up room.
        await asyncio.to_thread(file_system(location).rm, location, recursive=True)


def _copy(source: str, target: str, attempts: int, has_checkpoint: bool) -> None:
    """Copies all but what later attempts in the original home have written."""
    names = [name for name in _files(source) if attempt_number(name) <= attempts]
    if has_checkpoint and not any(re.fullmatch(r"step-[^/]+/quadriga\.json", n) for n in names):
        raise OSError("none is left from before the copy, or their storage is away")
    reading, writing = file_system(source), file_system(target)
    if "://" not in target:
        Path(target).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    for name in names:
        if "://" not in target:
            writing.makedirs(f"{target}/{name}".rpartition("/")[0], exist_ok=True)
        with reading.open(f"{source}/{name}") as old, writing.open(f"{target}/{name}", "wb") as new:
            shutil.copyfileobj(old, new)


def _files(folder: str) -> list[str]:
    """Lists the files under a folder. On a disk, fsspec would skip subfolders it cannot read."""
    if "://" in folder:
        prefix = f"{folder.partition('://')[2]}/"
        return [path.removeprefix(prefix) for path in file_system(folder).find(folder)]

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError) or error.filename != folder:
            raise error

    walked = os.walk(folder, onerror=fail)
    return [str(Path(above, name).relative_to(folder)) for above, _, own in walked for name in own]
