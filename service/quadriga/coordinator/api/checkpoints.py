"""Copies and removes the folder that holds a job's checkpoints, on a disk or in a bucket."""

import asyncio
import contextlib
import os
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from quadriga.coordinator.api.lookup import find_job
from quadriga.coordinator.api.statuses import PreconditionError, StatusError
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.settings import Settings
from quadriga.wire.buckets import file_system
from quadriga.wire.security.homes import PRIVATE_FOLDER
from quadriga.wire.storage import Folder, copy_file


async def make_own(leader: Leader, settings: Settings, job: Job) -> Job:
    """Gives a job in a copied home checkpoints of its own, and returns the job as it then is."""
    location = await copy(job, settings.checkpoint_root)
    job = await find_job(leader, job.id)
    if not job.shares_checkpoints:  # Another request was quicker.
        await discard(location)
        return await find_job(leader, job.id)
    job.move_checkpoints(location)
    job.home, job.shares_checkpoints = str(settings.home or ""), False
    leader.cluster.save(job)
    return job


async def copy(job: Job, checkpoint_root: str) -> str:
    """Copies a job's checkpoints to a new folder, and returns its location."""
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
        await asyncio.to_thread(file_system(location).rm, location, recursive=True)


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
            await asyncio.to_thread(file_system(location).rm, location, recursive=True)
        elif job.training.checkpoint:
            raise OSError("it no longer finds anything there")
    except Exception as error:
        raise PreconditionError(
            "CHECKPOINTS_LEFT",
            f"Job {job.id} is deleted, but {location} is not. Remove it yourself. "
            f"The coordinator cannot: {error}",
        ) from None


async def remove_all(jobs: Iterable[Job]) -> None:
    """Removes as many as it can, and then raises the first failure."""
    failures = []
    for job in jobs:
        try:
            await remove(job)
        except PreconditionError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]


def _shared(finding: str) -> StatusError:
    message = f"Nothing was deleted. {finding} Delete the job without --checkpoints."
    return PreconditionError("CHECKPOINTS_SHARED", message)


def _exists(location: str) -> bool:
    """Raises if the storage fails, where fsspec's own `exists` would return False."""
    try:
        file_system(location).info(location)
    except FileNotFoundError:
        return False
    return True


def _newest_claim(location: str) -> int:
    claims = (Folder.at(location) / "attempts").names()
    return max((_attempt_number(f"attempts/{name}") for name in claims), default=0)


def _copy(source: str, target: str, attempts: int, has_checkpoint: bool) -> None:
    """Copies all but what later attempts in the original home wrote. `source` is only read."""
    names = [name for name in Folder.at(source).files() if _attempt_number(name) <= attempts]
    if has_checkpoint and not any(re.fullmatch(r"step-[^/]+/quadriga\.json", n) for n in names):
        raise OSError("none is left from before the copy, or their storage is away")
    if "://" not in target:
        Path(target).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    folder = source if "://" in source else os.path.realpath(source)
    for name in names:
        copy_file(folder, name, f"{target}/{name}")


def _attempt_number(name: str) -> int:
    """Returns which attempt wrote this path in a job's folder, or 0 if the path does not say."""
    match = re.search(r"(?:^attempts/|attempt-)(\d+)", name)
    return int(match[1]) if match else 0
