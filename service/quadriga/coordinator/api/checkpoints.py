"""Copies and removes the folder that holds a job's checkpoints, on a disk or in a bucket."""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

from quadriga.coordinator.api.statuses import PreconditionError, StatusError
from quadriga.coordinator.model.entities import Job
from quadriga.wire.security.homes import PRIVATE_FOLDER


async def copy(job: Job, checkpoint_root: str) -> str:
    """Gives a job in a copied home checkpoints of its own, and returns their location."""
    source, target = job.checkpoint_location, f"{checkpoint_root}/{job.id}-{secrets.token_hex(3)}"
    try:
        await asyncio.to_thread(
            _copy, source, target, len(job.attempts), bool(job.training.checkpoint)
        )
    except Exception as error:  # Each kind of bucket has errors of its own.
        await discard(target)
        raise PreconditionError(
            "CHECKPOINTS_NOT_COPIED",
            f"This home is a copy, so job {job.id} needs checkpoints of its own, and those in "
            f"{source} cannot be copied to {target}: {error}. Mend that and try again, or resume "
            "the job in the original home.",
        ) from None
    return target


async def discard(location: str) -> None:
    with contextlib.suppress(Exception):  # No job knows of it, so at worst it takes up room.
        await asyncio.to_thread(_file_system(location).rm, location, recursive=True)


async def check_removable(job: Job) -> None:
    """Refuses if the checkpoints are shared, or if the coordinator cannot see their storage."""
    location = job.checkpoint_location
    if job.shares_checkpoints:
        raise _shared(f"This home is a copy, and {location} belongs to the original.")
    try:
        if await asyncio.to_thread(_exists, location):
            if await asyncio.to_thread(_newest_claim, location) > len(job.attempts):
                raise _shared(f"Another coordinator has continued job {job.id} in {location}.")
            return
        if not job.training.checkpoint:
            return
        problem = "it finds nothing there"
    except StatusError:
        raise
    except Exception as error:  # Each kind of bucket has errors of its own.
        problem = str(error)
    raise PreconditionError(
        "CHECKPOINTS_OUT_OF_REACH",
        f"Nothing was deleted. Remove {location} yourself, and delete the job without "
        f"--checkpoints. The coordinator cannot: {problem}",
    )


async def remove(job: Job) -> None:
    location = job.checkpoint_location
    try:
        if await asyncio.to_thread(_exists, location):
            await asyncio.to_thread(_file_system(location).rm, location, recursive=True)
        elif job.training.checkpoint:
            raise OSError("it no longer finds anything there")
    except Exception as error:
        raise PreconditionError(
            "CHECKPOINTS_LEFT",
            f"Job {job.id} is deleted, but {location} is not. Remove it yourself. "
            f"The coordinator cannot: {error}",
        ) from None


def _shared(finding: str) -> StatusError:
    message = f"Nothing was deleted. {finding} Delete the job without --checkpoints."
    return PreconditionError("CHECKPOINTS_SHARED", message)


def _exists(location: str) -> bool:
    """Raises if the storage fails, where fsspec's own `exists` would return False."""
    try:
        _file_system(location).info(location)
    except FileNotFoundError:
        return False
    return True


def _newest_claim(location: str) -> int:
    claims = f"{location}/attempts"
    paths = _file_system(claims).ls(claims, detail=False) if _exists(claims) else []
    return max((_attempt_number(f"attempts/{p.rpartition('/')[2]}") for p in paths), default=0)


def _copy(source: str, target: str, attempts: int, has_checkpoint: bool) -> None:
    """Copies all but what later attempts in the original home wrote. `source` is only read."""
    names = [name for name in _files(source) if _attempt_number(name) <= attempts]
    if has_checkpoint and not any(re.fullmatch(r"step-[^/]+/quadriga\.json", n) for n in names):
        raise OSError("none is left from before the copy, or their storage is away")
    reading, writing = _file_system(source), _file_system(target)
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
        return [path.removeprefix(prefix) for path in _file_system(folder).find(folder)]

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError) or error.filename != folder:
            raise error

    walked = os.walk(folder, onerror=fail)
    return [str(Path(above, name).relative_to(folder)) for above, _, own in walked for name in own]


def _file_system(location: str) -> Any:
    import fsspec  # Imported late, since few coordinators ever need it.

    scheme, is_url, _ = location.partition("://")
    return fsspec.filesystem(scheme if is_url else "file", use_listings_cache=False)


def _attempt_number(name: str) -> int:
    """Returns which attempt wrote this path in a job's folder, or 0 if the path does not say."""
    match = re.search(r"(?:^attempts/|attempt-)(\d+)", name)
    return int(match[1]) if match else 0
