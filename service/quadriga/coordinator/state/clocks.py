"""Keeps deadlines and the order of events right when clocks are set, or differ between hosts."""

from quadriga.coordinator.model.entities import Attempt, Worker
from quadriga.coordinator.model.retries import MAX_STORAGE_BACKOFF_SECONDS
from quadriga.coordinator.state.cluster import Cluster
from quadriga.coordinator.state.quarantine import QUARANTINE_SECONDS
from quadriga.v1.agent_service_pb2 import ReconcileRequest

REMEMBERED_CALLS = 16
# A smaller difference may be only the time that calls take.
MIN_SKEW_SECONDS = 0.1


def correct_event_times(worker: Worker, request: ReconcileRequest, now: float) -> None:
    """Moves events' times to the coordinator's clock, since a gang's earliest failure is its cause.

    The smallest delay among recent calls is the best estimate of the skew between the clocks.
    """
    if not request.HasField("send_time"):
        return
    delay = now - request.send_time.seconds - request.send_time.nanos / 1e9
    worker.call_delays = [*worker.call_delays, delay][-REMEMBERED_CALLS:]
    if abs(skew := min(worker.call_delays)) < MIN_SKEW_SECONDS:
        return
    for report in request.trainers:
        for event in report.events:
            seconds = event.time.seconds + event.time.nanos / 1e9 + skew
            if event.HasField("time") and 0 < seconds < 2**35:
                event.time.FromNanoseconds(int(seconds * 1e9))


def follow_clock(cluster: Cluster, seconds: float) -> None:
    """Moves every deadline and running timer, after the clock has jumped ahead by `seconds`."""
    for worker in cluster.workers.values():
        worker.deadline += seconds
        worker.last_seen_time += seconds
        worker.call_delays = [delay + seconds for delay in worker.call_delays]
        if worker.quarantined_until is not None:
            worker.quarantined_until += seconds
            cluster.save_worker(worker)
    for account in cluster.accounts.by_user.values():
        account.usage.time += seconds
        cluster.changes.accounts[account.user] = account
    if cluster.last_trial_end:
        cluster.last_trial_end += seconds
    for job in cluster.queue:
        job.queued_time += seconds
        if job.kept_usage:
            job.kept_usage.time += seconds
        if job.not_before:
            job.not_before += seconds
        cluster.save(job)
    for job in cluster.running.values():
        _move_attempt(job.attempt, seconds)
        cluster.save(job, job.attempt)
    cluster.needs_scheduling = True


def bound_pauses(cluster: Cluster, now: float) -> None:
    """Caps stored pauses, since the coordinator that set them may have had a fast clock."""
    for worker in cluster.workers.values():
        if (worker.quarantined_until or 0.0) > now + QUARANTINE_SECONDS:
            worker.quarantined_until = now + QUARANTINE_SECONDS
    for job in cluster.queue:
        job.not_before = min(job.not_before, now + MAX_STORAGE_BACKOFF_SECONDS)


def _move_attempt(attempt: Attempt, seconds: float) -> None:
    attempt.start_time += seconds
    attempt.postpone_end(seconds)
    if attempt.growable_since is not None:
        attempt.growable_since += seconds
    for rank in attempt.ranks:
        if rank.missing_since is not None:
            rank.missing_since += seconds
        for cause in filter(None, (rank.exit, rank.stall)):
            cause.time += seconds
