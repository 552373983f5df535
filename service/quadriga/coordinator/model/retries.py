"""Whether and when a job starts again. Each kind of cause has its own budget."""

from quadriga.coordinator.model.entities import Cause, Job, outcome_name
from quadriga.v1 import job_pb2

# The pauses add up to a minute: enough for storage that is only away, and little for a person
# who waits for storage that is full or misconfigured.
STORAGE_RETRIES = 6
MAX_STORAGE_BACKOFF_SECONDS = 30.0
MAX_BACKOFF_SECONDS = 10.0

_GAVE_WAY = (job_pb2.OUTCOME_STOPPED, job_pb2.OUTCOME_PREEMPTED, job_pb2.OUTCOME_DRAINED)


def charge(job: Job, cause: Cause) -> str | None:
    """Uses one retry. Returns the job's error if there was none left."""
    used, budget = job.retries, job.spec.retries
    detail = cause.detail or f"The attempt ended as {outcome_name(cause.outcome)}."
    if not cause.uses_retry:
        return None
    if cause.outcome in _GAVE_WAY:
        used.preemptions += 1
        if used.preemptions <= budget.preemptions:
            return None
        return f"Stopped more often than retries.preemptions ({budget.preemptions}). {detail}"
    if cause.outcome == job_pb2.OUTCOME_STORAGE_FAULT:
        used.storage_faults += 1
        return detail if used.storage_faults > STORAGE_RETRIES else None
    if cause.outcome != job_pb2.OUTCOME_WORKER_LOST:
        used.false_starts = 0 if job.attempt.has_stepped else used.false_starts + 1
    if cause.outcome == job_pb2.OUTCOME_FAILED:
        used.errors += 1
        return detail if used.errors > budget.errors else None
    used.failures += 1
    if used.failures <= budget.failures:
        return None
    return (
        f"Failed more often than retries.failures ({budget.failures}) without a new checkpoint, "
        f"last on {cause.worker_id or 'its workers'}. {detail}"
    )


def restart(job: Job, cause: Cause, now: float) -> None:
    """Counts a restart, and sets how long the job pauses in the queue."""
    name, backoff = outcome_name(cause.outcome), _backoff_seconds(job, cause)
    job.restarts[name] = job.restarts.get(name, 0) + 1
    job.queued_time, job.not_before = now, now + backoff if backoff else 0.0


def _backoff_seconds(job: Job, cause: Cause) -> float:
    """Returns the pause after a storage fault, or after repeated failures before the first step."""
    if cause.outcome == job_pb2.OUTCOME_STORAGE_FAULT:
        return min(MAX_STORAGE_BACKOFF_SECONDS, 2.0 ** (job.retries.storage_faults - 1))
    false_starts = job.retries.false_starts
    if false_starts < 2 or cause.outcome in (*_GAVE_WAY, job_pb2.OUTCOME_WORKER_LOST):
        return 0.0
    return min(MAX_BACKOFF_SECONDS, 2.0 ** min(false_starts - 2, 10))


def workers_to_avoid(job: Job) -> list[str]:
    """Lists where the job has just failed. Storage faults count: one host may lack a mount."""
    recent = job.attempts[-STORAGE_RETRIES:] if job.retries.storage_faults else []
    return job.failed_on + [
        attempt.cause.worker_id
        for attempt in recent
        if attempt.cause and attempt.cause.outcome == job_pb2.OUTCOME_STORAGE_FAULT
    ]
