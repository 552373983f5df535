"""Finds the jobs and sweeps that a call names, whether memory or only the database holds them."""

from collections.abc import Collection

import grpc

from quadriga.coordinator.api import validation
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.leader import ClusterView, Leader
from quadriga.coordinator.model.entities import Job, JobState
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.sweeps import ranking
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JOB_ID


async def find_job(leader: ClusterView, job_id: str) -> Job:
    validation.check_id("id", job_id)
    if not (found := await leader.find_jobs([job_id])):
        await leader.durable()  # If it was just deleted, commit that before saying so.
        message = f"There is no job {job_id!r}. See `quadriga list`."
        for sweep in await leader.find_sweeps([job_id]):
            message = f"{job_id} is a sweep, not a job. Name one of its trials"
            best = ranking.best(sweep)
            message += f", such as the best, {best.job_id}." if best else "."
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
    if leader.cluster.seen_requests.is_new(request_id):
        return None
    in_memory = leader.cluster.jobs_by_request
    is_unknown = request_id and request_id not in in_memory
    job_id = await leader.read(StoreReader.job_id_of_request, request_id) if is_unknown else None
    stored = await leader.find_jobs([job_id]) if job_id else []
    return stored[0] if stored else in_memory.get(request_id)


async def with_its_sweep(leader: Leader, job: Job) -> Job:
    """Brings a trial's sweep into memory, as resuming or deleting the trial requires."""
    if not job.trial:
        return job
    sweep = await find_sweep(leader, job.sweep_id)
    sweep.used_time = leader.now()
    leader.cluster.sweeps[sweep.id] = sweep
    return await find_job(leader, job.id)


async def find_sweep(leader: ClusterView, sweep_id: str) -> Sweep:
    validation.check_id("id", sweep_id)
    if not (found := await leader.find_sweeps([sweep_id])):
        await leader.durable()
        message = f"There is no sweep {sweep_id!r}. See `quadriga list`."
        raise StatusError(grpc.StatusCode.NOT_FOUND, "SWEEP_NOT_FOUND", message)
    return found[0]


async def find_own_sweep(leader: Leader, sweep_id: str) -> Sweep:
    sweep = await find_sweep(leader, sweep_id)
    current_caller().check_owns(sweep.id, sweep.user, "Sweep")
    return sweep


async def find_sweep_by_request(leader: Leader, request_id: str) -> Sweep | None:
    """Looks in memory last, as `find_by_request` does."""
    if not request_id:
        return None
    sweep_id = await leader.read(StoreReader.sweep_id_of_request, request_id)
    stored = await leader.find_sweeps([sweep_id]) if sweep_id else []
    held = (sweep for sweep in leader.cluster.sweeps.values() if sweep.request_id == request_id)
    return stored[0] if stored else next(held, None)


async def newest_jobs(
    leader: Leader, before_number: int, states: Collection[JobState], count: int, sweep_id: str = ""
) -> tuple[list[Job], bool]:
    """Returns up to `count` jobs, and whether there are more. If so, it returns at least one."""
    while True:
        job_ids = await leader.read(
            StoreReader.newest_job_ids, before_number, states, count + 1, sweep_id
        )
        found = await leader.find_jobs(job_ids[:count])
        if found or not job_ids:
            return found, len(job_ids) > count
        await leader.durable()  # All were just deleted. Commit that, and query again.
