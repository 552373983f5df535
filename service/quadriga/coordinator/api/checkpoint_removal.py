"""Removes a deleted job's checkpoints, if they are in reach and are its alone."""

import asyncio
import re
from typing import Any

import grpc

from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.model.entities import Job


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
    raise StatusError(
        grpc.StatusCode.FAILED_PRECONDITION,
        "CHECKPOINTS_OUT_OF_REACH",
        f"Nothing was deleted. Remove {location} yourself, and delete the job without "
        f"--checkpoints. The coordinator cannot: {problem}",
    )


async def remove(job: Job) -> None:
    try:
        await asyncio.to_thread(_remove, job.checkpoint_location, bool(job.training.checkpoint))
    except Exception as error:
        raise StatusError(
            grpc.StatusCode.FAILED_PRECONDITION,
            "CHECKPOINTS_LEFT",
            f"Job {job.id} is deleted, but {job.checkpoint_location} is not. Remove it yourself. "
            f"The coordinator cannot: {error}",
        ) from None


def file_system(location: str) -> Any:
    import fsspec  # Imported late, since few coordinators ever need it.

    scheme, is_url, _ = location.partition("://")
    return fsspec.filesystem(scheme if is_url else "file", use_listings_cache=False)


def attempt_number(name: str) -> int:
    """Returns which attempt wrote this path in a job's folder, or 0 if the path does not say."""
    match = re.search(r"(?:^attempts/|attempt-)(\d+)", name)
    return int(match[1]) if match else 0


def _shared(finding: str) -> StatusError:
    message = f"Nothing was deleted. {finding} Delete the job without --checkpoints."
    return StatusError(grpc.StatusCode.FAILED_PRECONDITION, "CHECKPOINTS_SHARED", message)


def _exists(location: str) -> bool:
    """Raises if the storage fails, where fsspec's own `exists` would return False."""
    try:
        file_system(location).info(location)
    except FileNotFoundError:
        return False
    return True


def _newest_claim(location: str) -> int:
    claims = f"{location}/attempts"
    paths = file_system(claims).ls(claims, detail=False) if _exists(claims) else []
    return max((attempt_number(f"attempts/{p.rpartition('/')[2]}") for p in paths), default=0)


def _remove(location: str, must_exist: bool) -> None:
    if _exists(location):
        file_system(location).rm(location, recursive=True)
    elif must_exist:
        raise OSError("it no longer finds anything there")
