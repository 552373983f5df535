"""Finds the jobs that a call names, whether memory or only the database holds them."""

from collections.abc import Collection

import grpc

from quadriga.coordinator.api import validation
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.leader import ClusterView, Leader
from quadriga.coordinator.model.entities import Job, JobState
from quadriga.coordinator.store.reader import StoreReader
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JOB_ID


async def find_job(leader: ClusterView, job_id: str) -> Job:
    validation.check_id("id", job_id)
    if not (found := await leader.find_jobs([job_id])):
        await leader.durable()  # If it was just deleted, commit that before saying so.
        message = f"There is no job {job_id!r}. See `quadriga list`."
        raise StatusError(grpc.StatusCode.NOT_FOUND, "JOB_NOT_FOUND", message)
    return found[0]


async def find_by_prefix(leader: Leader, prefix: str) -> Job:
    """Finds a job by its id, or by a beginning that no other job's id has."""
    validation.check_id("id", prefix)
    is_short = prefix and not JOB_ID.fullmatch(prefix)
    job_ids = await leader.read(StoreReader.job_ids_beginning, prefix, 4) if is_short else []
    if len(job_ids) > 1:
        raise InputError(
            f"Several jobs begin with {prefix!r}, as {', '.join(job_ids)} do. Give more of the id."
        )
    return await find_job(leader, job_ids[0] if job_ids else prefix)


async def find_own_job(leader: Leader, job_id: str) -> Job:
    """Finds a job for a call that changes it, which only its user and admins may make."""
    job = await find_job(leader, job_id)
    current_caller().check_owns(job.id, job.user)
    return job


async def find_by_request(leader: Leader, request_id: str) -> Job | None:
    """Looks in memory last, so that of two simultaneous submits the second sees the first."""
    in_memory = leader.cluster.jobs_by_request
    is_unknown = request_id and request_id not in in_memory
    job_id = await leader.read(StoreReader.job_id_of_request, request_id) if is_unknown else None
    stored = await leader.find_jobs([job_id]) if job_id else []
    return stored[0] if stored else in_memory.get(request_id)


async def newest_jobs(
    leader: Leader, before_number: int, states: Collection[JobState], count: int
) -> tuple[list[Job], bool]:
    """Returns up to `count` jobs, and whether there are more. If so, it returns at least one."""
    while True:
        job_ids = await leader.read(StoreReader.newest_job_ids, before_number, states, count + 1)
        found = await leader.find_jobs(job_ids[:count])
        if found or not job_ids:
            return found, len(job_ids) > count
        await leader.durable()  # All were just deleted. Commit that, and query again.
