"""Tells a host that fails every job from a job that fails on every host."""

from quadriga.coordinator.model.entities import Cause, Job, Worker
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import job_pb2

# Each strike must come from a different job, so that one bad job cannot quarantine a host.
STRIKES = 3
QUARANTINE_SECONDS = 300.0

_SUSPICIOUS = (job_pb2.OUTCOME_CRASHED, job_pb2.OUTCOME_HUNG, job_pb2.OUTCOME_HOST_FAULT)


def note_failure(cluster: Cluster, job: Job, cause: Cause, now: float) -> None:
    """A failure before the first step counts against the host, unless the job fails elsewhere."""
    if cause.outcome not in _SUSPICIOUS or job.attempt.has_stepped:
        return
    if not cause.uses_retry:  # Its worker is unhealthy, and will say by itself when that is over.
        return
    if cause.worker_id not in job.failed_on:
        job.failed_on.append(cause.worker_id)
    for worker in _known(cluster, job.failed_on):
        if len(job.failed_on) == 1:
            _strike(cluster, worker, job, now)
        elif job.id in worker.strikes:
            worker.strikes.remove(job.id)
            if len(worker.strikes) < STRIKES:
                worker.quarantined_until = None
            cluster.save_worker(worker)


def note_first_step(cluster: Cluster, job: Job, now: float) -> None:
    """Clears the hosts on which the job has stepped, and blames those on which it failed before."""
    hosts = [rank.worker_id for rank in job.attempt.ranks]
    for worker in _known(cluster, hosts):
        if worker.strikes:
            release(cluster, worker)
    if len(job.failed_on) > 1:
        for worker in _known(cluster, [id_ for id_ in job.failed_on if id_ not in hosts]):
            _strike(cluster, worker, job, now)
    job.failed_on = []


def release(cluster: Cluster, worker: Worker) -> None:
    worker.strikes, worker.quarantined_until = [], None
    cluster.save_worker(worker)


def _strike(cluster: Cluster, worker: Worker, job: Job, now: float) -> None:
    if job.id not in worker.strikes:
        worker.strikes.append(job.id)
        if len(worker.strikes) >= STRIKES:
            worker.quarantined_until = now + QUARANTINE_SECONDS
        cluster.save_worker(worker)


def _known(cluster: Cluster, worker_ids: list[str]) -> list[Worker]:
    return [cluster.workers[id_] for id_ in worker_ids if id_ in cluster.workers]
