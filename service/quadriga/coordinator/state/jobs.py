"""A job's life: queued, running, and perhaps queued again, until it ends and is removed."""

from typing import Any

from quadriga.coordinator.model import goodput, retries
from quadriga.coordinator.model.end_cause import decide_end_cause, primary_causes, success_of
from quadriga.coordinator.model.entities import Attempt, Cause, Job, JobState, Rank, RetryCounts
from quadriga.coordinator.model.sweep import Trial
from quadriga.coordinator.scheduler.plan import JobStart
from quadriga.coordinator.state import quarantine, replays
from quadriga.coordinator.state.cluster import Cluster, Removal
from quadriga.coordinator.sweeps import pacing
from quadriga.v1 import job_pb2, spec_pb2


def submit(cluster: Cluster, now: float, *, job_id: str, **fields: Any) -> Job:
    """Queues a new job. `fields` are those of Job that its submitter decides, such as `spec`."""
    turn = cluster.next_turn()
    fields.setdefault("number", turn)  # A fork has taken its own, to copy its history under.
    job = Job(id=job_id, create_time=now, turn=turn, queued_time=now, files_read=[], **fields)
    cluster.remember(job)
    cluster.job_counts[job.state] += 1
    cluster.save(job)
    cluster.needs_scheduling |= not cluster.plan.already_blocks(job)
    return job


def cancel(cluster: Cluster, job: Job, now: float, detail: str = "The job was cancelled.") -> None:
    if job.state == job_pb2.JOB_STATE_QUEUED:
        goodput.record_wait(job, now)
        _finish(cluster, job, job_pb2.JOB_STATE_CANCELLED, now)
    elif job.state == job_pb2.JOB_STATE_RUNNING:
        job.cancel_requested = True
        cluster.save(job)
        stop(cluster, job, Cause(job_pb2.OUTCOME_CANCELLED, detail), now)


def resume(cluster: Cluster, job: Job, spec: spec_pb2.JobSpec, now: float) -> None:
    """Puts an ended job at the back of the queue, with fresh retry budgets."""
    if job.id not in cluster.jobs:
        cluster.remember(job)
    if job.trial:
        _rejoin_sweep(cluster, job, job.trial, spec)
    job.redefine(spec, cluster.next_turn())
    job.end_time, job.error, job.cancel_requested = None, "", False
    job.retries, job.failed_on = RetryCounts(), []
    job.queued_time, job.not_before = now, 0.0
    job.kept_usage, job.goes_first = None, False
    replays.choose_next(cluster, job)
    cluster.move(job, job_pb2.JOB_STATE_QUEUED)


def start(cluster: Cluster, decision: JobStart, now: float) -> None:
    job = decision.job
    goodput.record_wait(job, now)
    ranks = [
        Rank(worker_id, cluster.workers[worker_id].choose_devices(decision.allocation.devices_each))
        for worker_id in decision.allocation.worker_ids
    ]
    attempt = Attempt(
        number=len(job.attempts) + 1,
        ranks=ranks,
        start_time=now,
        backfilled=decision.backfilled,
        overtaken_turns=[o.turn for o in decision.overtaken if o.group != job.group],
        checkpoint=job.training.checkpoint,
        history_step=job.training.history_step,
        is_replay=bool(job.fork and job.fork.replay),
    )
    job.attempts.append(attempt)
    job.kept_usage, job.goes_first = None, False
    cluster.hold_devices(job.user, attempt.device_count, now)
    cluster.move(job, job_pb2.JOB_STATE_RUNNING)
    cluster.save(job, attempt)
    cluster.notify_gang(job)
    cluster.notifications.queue_wait_seconds.append(now - job.queued_time)


def stop(cluster: Cluster, job: Job, cause: Cause, now: float) -> None:
    """Asks the trainers to save and exit, unless they are already ending for another reason."""
    attempt = job.attempt
    if attempt.stop or attempt.cause or primary_causes(attempt):
        return
    cause.time = now
    attempt.stop = cause
    _mark_ending(cluster, job)


def abort(cluster: Cluster, job: Job, cause: Cause) -> None:
    """Cancels a running job whose trainers must not save."""
    job.cancel_requested = True
    job.attempt.cause = job.attempt.cause or cause
    _mark_ending(cluster, job)


def note_exit(cluster: Cluster, job: Job, rank: Rank, cause: Cause, now: float) -> None:
    rank.exit = cause
    if cause.outcome == job_pb2.OUTCOME_STOPPED:
        # If we did not ask it to stop, it got SIGTERM from outside, and its peers are saving too.
        detail = f"The trainer on {rank.worker_id} was told to stop from outside."
        stop(cluster, job, Cause(cause.outcome, detail, rank.worker_id), now)
    elif cause.outcome != job_pb2.OUTCOME_SUCCEEDED:
        note_trouble(cluster, job, now)
    cluster.save(job, job.attempt)
    cluster.notifications.worker_ids.add(rank.worker_id)


def note_trouble(cluster: Cluster, job: Job, now: float) -> None:
    if job.attempt.trouble_time is None:
        job.attempt.trouble_time = now
        _mark_ending(cluster, job)


def review(cluster: Cluster, job: Job, now: float) -> None:
    """Ends a running job's attempt once its cause is known."""
    attempt = job.attempt
    if not attempt.cause:
        attempt.cause = decide_end_cause(job, not cluster.silent_workers(attempt), now)
        if not attempt.cause:
            return
        _mark_ending(cluster, job)
    # An agent starts no trainer before the devices' last holder has gone, so a restart need
    # not wait for that. CANCELLED, though, promises that nothing runs any more.
    if not job.cancel_requested or all(rank.exit for rank in attempt.ranks):
        _end_attempt(cluster, job, success_of(attempt) or attempt.cause, now)


def delete(cluster: Cluster, job: Job, now: float) -> None:
    if job.trial:
        job.trial.is_deleted = True
        cluster.save_trial(job)
    if job.id in cluster.jobs:
        cluster.forget(job)
    cluster.job_counts[job.state] -= 1
    cluster.changes.delete_job(job)
    _note_removal(cluster, job, Removal(now, survivor=None))


def expire(cluster: Cluster, job: Job, now: float) -> None:
    """Drops the job's log, history and bundle. Its record stays, with its checkpoints' paths."""
    job.expired = True
    cluster.save(job)
    _note_removal(cluster, job, Removal(now, survivor=job))


def _rejoin_sweep(cluster: Cluster, job: Job, trial: Trial, spec: spec_pb2.JobSpec) -> None:
    """A resumed trial competes again, unless its result could not be compared with the others'."""
    sweep = cluster.sweeps[trial.sweep_id]
    has_other_length = (spec.steps, spec.epochs) != (job.spec.steps, job.spec.epochs)
    trial.is_frozen |= has_other_length or bool(pacing.missing_metric_error(sweep))
    if trial.is_frozen:
        cluster.save_trial(job)
        return
    trial.is_spared, trial.stop_reason = trial.is_spared or bool(trial.stop_reason), ""
    if sweep.has_ended:
        sweep.state, sweep.end_time, sweep.error = job_pb2.JOB_STATE_QUEUED, None, ""
        cluster.save_sweep(sweep)


def _note_removal(cluster: Cluster, job: Job, removal: Removal) -> None:
    cluster.changes.jobs_to_purge.add(job.number)
    cluster.removals.pop(job.id, None)
    cluster.removals[job.id] = removal


def _end_attempt(cluster: Cluster, job: Job, cause: Cause, now: float) -> None:
    job.attempt.cause, job.attempt.end_time = cause, now
    cluster.save(job, job.attempt)
    goodput.record_end(job, now)
    cluster.hold_devices(job.user, -job.attempt.device_count, now)
    if job.trial:
        cluster.last_trial_end = now
    quarantine.note_failure(cluster, job, cause, now)
    has_succeeded = cause.outcome == job_pb2.OUTCOME_SUCCEEDED
    if has_succeeded and not job.attempt.is_replay:
        _finish(cluster, job, job_pb2.JOB_STATE_SUCCEEDED, now)
    elif job.cancel_requested:
        _finish(cluster, job, job_pb2.JOB_STATE_CANCELLED, now)
    elif error := replays.shortfall(job) if has_succeeded else retries.charge(job, cause):
        job.error = replays.failure(job, error)
        _finish(cluster, job, job_pb2.JOB_STATE_FAILED, now)
    else:
        if has_succeeded:
            job.queued_time, job.not_before = now, 0.0
        else:
            retries.restart(job, cause, now)
        # It had its devices by right, so a crash or a resize does not cost it its turn.
        job.goes_first = not job.attempt.backfilled and cause.outcome != job_pb2.OUTCOME_PREEMPTED
        replays.choose_next(cluster, job)
        cluster.move(job, job_pb2.JOB_STATE_QUEUED)


def _finish(cluster: Cluster, job: Job, state: JobState, now: float) -> None:
    job.end_time = now
    if state == job_pb2.JOB_STATE_CANCELLED:
        job.trial_bundle_digest = ""
    job.adopt_trial_bundle()  # An error may name its files, and a resume must find them.
    cluster.move(job, state)


def _mark_ending(cluster: Cluster, job: Job) -> None:
    cluster.ending[job.id] = job
    cluster.save(job, job.attempt)
    cluster.notify_gang(job)
