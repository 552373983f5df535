"""The two things that happen to a cluster unasked: scheduling, and the passing of time."""

from itertools import takewhile

from quadriga.coordinator.model.entities import Cause, Job, Worker
from quadriga.coordinator.scheduler.planner import make_plan
from quadriga.coordinator.state import growth, jobs, quarantine, workers
from quadriga.coordinator.state.cluster import LINGER_SECONDS, Cluster
from quadriga.v1 import job_pb2

# A worker whose peers have lost it gets this long to answer, in place of the whole timeout.
ANSWER_SECONDS = 3.0
FORGET_WORKER_SECONDS = 3600.0


def schedule(cluster: Cluster, now: float) -> None:
    previous = cluster.plan
    running = cluster.running.values()
    plan = make_plan(cluster.workers.values(), cluster.queue, running, now, cluster.quotas)
    for start in plan.starts:
        jobs.start(cluster, start, now)
    for job, cause in plan.stops:
        jobs.stop(cluster, job, cause, now)
    for job in previous.roomy.values():
        if job.id not in plan.roomy:
            job.attempt.roomy_since = None
    for job in plan.roomy.values():
        if job.attempt.roomy_since is None:
            job.attempt.roomy_since = now
    cluster.plan = plan
    cluster.needs_scheduling = not plan.is_final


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
        for job in cluster.plan.roomy.values():
            if growth.should_grow(job, now):
                detail = "It stopped to continue on more devices."
                jobs.stop(
                    cluster, job, Cause(job_pb2.OUTCOME_RESIZED, detail, uses_retry=False), now
                )
    _forget_the_past(cluster, before=now - LINGER_SECONDS)


def is_awaiting_workers(cluster: Cluster, now: float) -> bool:
    """Whether some worker is on its way to being given up."""
    late = now + cluster.worker_timeout_seconds / 2
    return any(not w.lost and w.deadline < late for w in cluster.workers.values()) or any(
        jobs.unanswering_workers(cluster, job.attempt) for job in cluster.ending.values()
    )


def excuse(cluster: Cluster, seconds: float) -> None:
    """Moves deadlines by a time for which the coordinator, not its workers, was unwell."""
    for worker in cluster.workers.values():
        worker.deadline += seconds
    for job in cluster.ending.values():
        if job.attempt.stop:
            job.attempt.stop.time += seconds
        if job.attempt.trouble_time is not None:
            job.attempt.trouble_time += seconds


def _forget_the_past(cluster: Cluster, before: float) -> None:
    for job in list(takewhile(lambda job: (job.end_time or 0.0) <= before, cluster.ended.values())):
        cluster.forget(job)
    removals = cluster.removals
    for job_id in list(takewhile(lambda job_id: removals[job_id].time <= before, removals)):
        del removals[job_id]


def _tick_worker(cluster: Cluster, worker: Worker, now: float) -> None:
    if worker.quarantined_until is not None and now >= worker.quarantined_until:
        quarantine.release(cluster, worker)
    if now < worker.deadline:
        return
    if not worker.lost:
        _lose_silent(cluster, worker, now)
    elif now >= worker.deadline + FORGET_WORKER_SECONDS and not (worker.drained or worker.ranks):
        del cluster.workers[worker.id]
        cluster.changes.workers[worker.id] = None


def _tick_ending(cluster: Cluster, job: Job, now: float) -> None:
    attempt = job.attempt
    for worker in jobs.unanswering_workers(cluster, attempt):
        # Answering its held call makes a live agent call again.
        cluster.news.worker_ids.add(worker.id)
        if worker.has_called and now >= (attempt.trouble_time or now) + ANSWER_SECONDS:
            _lose_silent(cluster, worker, now)
    if job.id in cluster.ending:
        jobs.review(cluster, job, now)


def _lose_silent(cluster: Cluster, worker: Worker, now: float) -> None:
    workers.lose(cluster, worker, f"The agent on {worker.id} fell silent.", now)
