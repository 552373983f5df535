"""Removes an ended job: it is deleted on request, or its data expires with age."""

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.state.cluster import Cluster, Removal


def delete(cluster: Cluster, job: Job, now: float) -> None:
    if job.id in cluster.jobs:
        cluster.forget(job)
    cluster.job_counts[job.state] -= 1
    cluster.changes.delete_job(job)
    _note(cluster, job, Removal(now, survivor=None))


def expire(cluster: Cluster, job: Job, now: float) -> None:
    """Drops the job's log, history and bundle. Its record stays, with its checkpoints' paths."""
    job.expired = True
    cluster.save(job)
    _note(cluster, job, Removal(now, survivor=job))


def _note(cluster: Cluster, job: Job, removal: Removal) -> None:
    cluster.changes.jobs_to_purge.add(job.number)
    cluster.removals.pop(job.id, None)
    cluster.removals[job.id] = removal
