"""What happens as time passes: silent workers are lost, attempts end, old jobs are forgotten."""

from itertools import takewhile

from quadriga.coordinator.model.entities import Cause, Job, Worker
from quadriga.coordinator.scheduler import growth
from quadriga.coordinator.state import jobs, quarantine, workers
from quadriga.coordinator.state.cluster import LINGER_SECONDS, Cluster
from quadriga.v1 import job_pb2

# When a gang fails, each of its workers has this long to call, in place of the whole timeout.
ANSWER_SECONDS = 3.0
FORGET_WORKER_SECONDS = 3600.0


def tick(cluster: Cluster, now: float) -> None:
    """Acts on every deadline that has passed."""
    for worker in list(cluster.workers.values()):
        if now >= worker.deadline or worker.quarantined_until is not None:
            _tick_worker(cluster, worker, now)
    for job in list(cluster.ending.values()):
        # Losing a worker over one job may have ended another.
        if job.id in cluster.ending:
            _tick_ending(cluster, job, now)
    cluster.needs_scheduling |= now >= cluster.plan.valid_until
    if not cluster.needs_scheduling:
        for job in cluster.plan.growable.values():
            if growth.should_grow(job, now):
                detail = "It stopped to continue on more devices."
                cause = Cause(job_pb2.OUTCOME_RESIZED, detail, uses_retry=False)
                jobs.stop(cluster, job, cause, now)
    _forget_ended_jobs(cluster, before=now - LINGER_SECONDS)


def is_awaiting_workers(cluster: Cluster, now: float) -> bool:
    """Whether some worker has been silent for long enough that it may soon be declared lost."""
    late = now + cluster.worker_timeout_seconds / 2
    return any(not w.lost and w.deadline < late for w in cluster.workers.values()) or any(
        cluster.silent_workers(job.attempt) for job in cluster.ending.values()
    )


def extend(cluster: Cluster, seconds: float) -> None:
    """Extends the deadlines after the coordinator itself has stalled for `seconds`."""
    for worker in cluster.workers.values():
        worker.deadline += seconds
    for job in cluster.ending.values():
        job.attempt.postpone_end(seconds)


def _forget_ended_jobs(cluster: Cluster, before: float) -> None:
    for job in list(takewhile(lambda job: (job.end_time or 0.0) <= before, cluster.ended.values())):
        cluster.forget(job)
    for sweep in [s for s in cluster.sweeps.values() if s.used_time <= before and s.has_ended]:
        del cluster.sweeps[sweep.id]
    removals = cluster.removals
    for job_id in list(takewhile(lambda job_id: removals[job_id].time <= before, removals)):
        del removals[job_id]


def _tick_worker(cluster: Cluster, worker: Worker, now: float) -> None:
    if worker.quarantined_until is not None and now >= worker.quarantined_until:
        quarantine.release(cluster, worker)
    if now < worker.deadline:
        return
    if not worker.lost:
        workers.lose(cluster, worker, "fell silent", now)
    elif now >= worker.deadline + FORGET_WORKER_SECONDS and not (worker.drained or worker.ranks):
        del cluster.workers[worker.id]
        cluster.changes.workers[worker.id] = None


def _tick_ending(cluster: Cluster, job: Job, now: float) -> None:
    attempt = job.attempt
    for worker in cluster.silent_workers(attempt):
        # Answering its long poll makes an agent that is alive call again.
        cluster.notifications.worker_ids.add(worker.id)
        if worker.has_called and now >= (attempt.trouble_time or now) + ANSWER_SECONDS:
            workers.lose(cluster, worker, "fell silent", now)
    if job.id in cluster.ending:
        jobs.review(cluster, job, now)
