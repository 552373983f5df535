"""A worker's life: it joins, calls, drains, and falls silent or leaves."""

from quadriga.coordinator.model.entities import Cause, Job, Worker
from quadriga.coordinator.state import clocks, jobs, profiles, quarantine
from quadriga.coordinator.state.cluster import Cluster
from quadriga.coordinator.state.reports import EarlierSteps, apply_report
from quadriga.v1 import job_pb2, worker_pb2
from quadriga.v1.agent_service_pb2 import ReconcileRequest

# A cancelled call may overtake its successor, so one request without a trainer proves nothing.
FORGOTTEN_SECONDS = 3.0
NEVER_STARTED_SECONDS = 60.0
MAX_REASON_LENGTH = 1_000


def is_superseded(cluster: Cluster, info: worker_pb2.WorkerInfo) -> bool:
    known = cluster.workers.get(info.id)
    return known is not None and known.info.incarnation > info.incarnation


def reconcile(
    cluster: Cluster, request: ReconcileRequest, earlier_steps: EarlierSteps, now: float
) -> None:
    """Applies all that an agent reports. Applying the same request twice changes nothing."""
    worker = _register(cluster, request.worker, now)
    if worker.has_left:
        return
    worker.last_seen_time, worker.deadline = now, now + cluster.worker_timeout_seconds
    cluster.needs_scheduling |= not worker.has_called
    worker.has_called = True
    if worker.lost:
        worker.lost = False
        cluster.save_worker(worker)
    if (reason := request.unhealthy_reason[:MAX_REASON_LENGTH]) != worker.unhealthy_reason:
        worker.unhealthy_reason = reason
        cluster.save_worker(worker)
    clocks.correct_event_times(worker, request, now)
    if (request.draining or request.leaving) and not worker.draining:
        worker.draining = True
        _vacate(cluster, worker, f"The agent on {worker.id} shut down.", now)
    is_current = request.assignments_version == assignments_version(cluster, worker)
    for report in request.trainers:
        apply_report(cluster, worker, report, earlier_steps, now)
    _find_missing(cluster, worker, request, is_current, now)
    if request.leaving:
        worker.has_left = True
        lose(cluster, worker, "left", now)
    for job_id in [job_id for job_id in worker.ranks if job_id in cluster.ending]:
        jobs.review(cluster, cluster.jobs[job_id], now)


def assigned(cluster: Cluster, worker: Worker) -> list[Job]:
    """Returns the jobs for which the worker should be running a trainer."""
    held = ((cluster.jobs[job_id], index) for job_id, index in sorted(worker.ranks.items()))
    return [job for job, index in held if not (job.attempt.cause or job.attempt.ranks[index].exit)]


def assignments_version(cluster: Cluster, worker: Worker) -> str:
    """Encodes all that can change in the assignments, so that every coordinator agrees on it."""
    parts = []
    for job in assigned(cluster, worker):
        attempt = job.attempt
        flags = "r" * bool(attempt.rendezvous_address) + "s" * bool(attempt.stop)
        if profile := profiles.newest(job):
            flags += f"p{profile.number}"
        parts.append(f"{job.id}.{attempt.number}{flags}")
    return ",".join(parts) or "idle"


def drain(cluster: Cluster, worker: Worker, now: float) -> None:
    worker.drained = True
    _vacate(cluster, worker, f"{worker.id} was drained.", now)


def undrain(cluster: Cluster, worker: Worker) -> None:
    worker.drained = False
    quarantine.release(cluster, worker)


def lose(cluster: Cluster, worker: Worker, what_happened: str, now: float) -> None:
    detail = f"The agent on {worker.id} {what_happened}."
    worker.lost = True
    cluster.save_worker(worker)
    for job_id, index in list(worker.ranks.items()):
        job = cluster.jobs[job_id]
        rank = job.attempt.ranks[index]
        if not rank.exit:
            cause = Cause(job_pb2.OUTCOME_WORKER_LOST, detail, worker.id, worker.last_seen_time)
            jobs.note_exit(cluster, job, rank, cause, now)
        jobs.review(cluster, job, now)


def _register(cluster: Cluster, info: worker_pb2.WorkerInfo, now: float) -> Worker:
    old = cluster.workers.get(info.id)
    if old and old.info.incarnation >= info.incarnation:
        return old
    # Copy `info`, since a part of a message keeps the whole request in memory.
    worker = Worker(worker_pb2.WorkerInfo.FromString(info.SerializeToString()), now)
    if old:
        lose(cluster, old, "was restarted", now)
        worker.drained, worker.strikes = old.drained, old.strikes
        worker.quarantined_until = old.quarantined_until
        # A cancelled job holds these devices until its ranks on other workers have exited.
        worker.ranks, worker.device_jobs = old.ranks, old.device_jobs
        cluster.notifications.worker_ids.add(info.id)
    cluster.workers[info.id] = worker
    cluster.save_worker(worker)
    return worker


def _vacate(cluster: Cluster, worker: Worker, detail: str, now: float) -> None:
    cluster.save_worker(worker)
    for job_id in worker.ranks:
        cause = Cause(job_pb2.OUTCOME_DRAINED, detail, worker.id)
        jobs.stop(cluster, cluster.jobs[job_id], cause, now)


def _find_missing(
    cluster: Cluster, worker: Worker, request: ReconcileRequest, is_current: bool, now: float
) -> None:
    """Ends the ranks that the agent should list and does not."""
    listed = {(report.job_id, report.attempt) for report in request.trainers}
    for job_id, index in list(worker.ranks.items()):
        job = cluster.jobs[job_id]
        attempt, rank = job.attempt, job.attempt.ranks[index]
        if rank.exit or (job_id, attempt.number) in listed:
            rank.missing_since = None
            continue
        if rank.missing_since is None:
            rank.missing_since = now
        patience = FORGOTTEN_SECONDS if rank.sequence else NEVER_STARTED_SECONDS
        if request.draining or (is_current and (attempt.stop or attempt.cause)):
            cause = Cause(job_pb2.OUTCOME_STOPPED, "", worker.id, now)
        elif now >= rank.missing_since + patience:
            fault = "has forgotten" if rank.sequence else "never started"
            detail = f"The agent on {worker.id} {fault} the trainer."
            cause = Cause(job_pb2.OUTCOME_HOST_FAULT, detail, worker.id, rank.missing_since)
        else:
            continue
        jobs.note_exit(cluster, job, rank, cause, now)
        jobs.review(cluster, job, now)
