"""Accounts for every second since a job first started."""

import math
from collections.abc import Mapping

from quadriga.coordinator.model.entities import Attempt, Job
from quadriga.v1 import job_pb2

STEPS, DATA = "steps", "data"
REPORTED_USES = (STEPS, DATA, "evaluation", "checkpoint", "compile")
STARTUP, SHUTDOWN, LOST, WAITING = "startup", "shutdown", "lost", "waiting"
UNREPORTED = "unreported"


def reported_seconds(seconds_spent: Mapping[str, float]) -> dict[str, float]:
    """Keeps the known uses of time that have a finite, positive value."""
    return {
        use: seconds
        for use, seconds in seconds_spent.items()
        if use in REPORTED_USES and 0 < seconds < math.inf
    }


def record_progress(job: Job, seconds: Mapping[str, float], time: float) -> None:
    """Records the seconds that rank 0 reported at `time`."""
    attempt = job.attempt
    for use, amount in seconds.items():
        job.training.spend(use, amount)
        attempt.accounted_seconds += amount
    if attempt.startup_seconds is None:
        attempt.startup_seconds = _unaccounted(attempt, time)
        attempt.accounted_seconds += attempt.startup_seconds
        job.training.spend(STARTUP, attempt.startup_seconds)


def record_rollback(job: Job, restored_step: int) -> None:
    """Moves the time of the steps that have to run again from STEPS to LOST."""
    training = job.training
    voided = min(training.step - restored_step, training.timed_steps)
    if voided > 0:
        seconds = training.seconds.pop(STEPS, 0.0)
        lost = seconds * voided / training.timed_steps
        training.spend(STEPS, seconds - lost)
        training.spend(LOST, lost)
        training.timed_steps -= voided


def record_end(job: Job, now: float) -> None:
    """Records the time of the newest attempt that no report has accounted for."""
    attempt = job.attempt
    succeeded = attempt.cause and attempt.cause.outcome == job_pb2.OUTCOME_SUCCEEDED
    use = SHUTDOWN if succeeded or attempt.stop else LOST
    seconds = _unaccounted(attempt, now)
    job.training.spend(STARTUP if attempt.startup_seconds is None else use, seconds)


def record_wait(job: Job, now: float) -> None:
    """Records the wait in the queue that ends now. The wait for the first start does not count."""
    if job.attempts:
        job.training.spend(WAITING, now - job.queued_time)


def seconds_spent(job: Job, now: float) -> dict[str, float]:
    """Returns the recorded seconds by use, plus the time since the last record."""
    seconds = dict(job.training.seconds)
    if job.has_ended or not job.attempts:
        return seconds
    if job.state == job_pb2.JOB_STATE_QUEUED:
        use, amount = WAITING, max(0.0, now - job.queued_time)
    else:
        use = STARTUP if job.attempt.startup_seconds is None else UNREPORTED
        amount = _unaccounted(job.attempt, now)
    seconds[use] = seconds.get(use, 0.0) + amount
    return seconds


def goodput(seconds: Mapping[str, float]) -> float | None:
    total = sum(seconds.values())
    return seconds.get(STEPS, 0.0) / total if total else None


def steps_per_second(job: Job, now: float) -> float:
    if job.state != job_pb2.JOB_STATE_RUNNING:
        return 0.0
    return job.training.recent_steps.steps_per_second(job.attempt.number, now)


def _unaccounted(attempt: Attempt, time: float) -> float:
    return max(0.0, time - attempt.start_time - attempt.accounted_seconds)
