"""A sweep's life: it makes trials, stops some of them, and ends once they all have."""

from typing import Any

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.sweep import Sweep, Trial
from quadriga.coordinator.state import jobs
from quadriga.coordinator.state.cluster import Cluster, Removal
from quadriga.coordinator.sweeps import pacing, progress
from quadriga.coordinator.sweeps.proposals import Proposal
from quadriga.v1 import job_pb2
from quadriga.wire.step_blocks import StepBlock


def submit(cluster: Cluster, now: float, *, sweep_id: str, **fields: Any) -> Sweep:
    """`fields` are those of Sweep that its submitter decides, such as `spec`."""
    sweep = Sweep(number=cluster.next_turn(), id=sweep_id, create_time=now, **fields)
    cluster.sweeps[sweep.id] = sweep
    cluster.save_sweep(sweep)
    return sweep


def add_trial(
    cluster: Cluster, sweep: Sweep, proposal: Proposal, now: float, *, job_id: str, **fields: Any
) -> Job:
    """Queues the next trial. `fields` are those of Job that say where it keeps its files."""
    trial = Trial(
        sweep_id=sweep.id,
        number=len(sweep.trials) + 1,
        job_id=job_id,
        parameters=proposal.parameters,
        metric=sweep.settings.metric,
        is_invalid=bool(proposal.error),
    )
    sweep.trials.append(trial)
    fields |= {"spec": proposal.spec, "bundle_digest": sweep.bundle_digest, "user": sweep.user}
    job = jobs.submit(cluster, now, job_id=job_id, trial=trial, **fields)
    cluster.save_trial(job)
    if proposal.error:
        job.error, job.end_time = proposal.error, now
        cluster.move(job, job_pb2.JOB_STATE_FAILED)
    return job


def continue_trial(cluster: Cluster, sweep: Sweep, job: Job | None, now: float) -> None:
    """Resumes the first of `to_resume`, whose job this is, unless nothing is left to resume."""
    trial = sweep.trials[sweep.to_resume.pop(0) - 1]
    cluster.save_sweep(sweep)
    if not job or job.expired or job.shares_checkpoints or trial.is_frozen:
        trial.is_spared = True  # Otherwise it would be the runner-up again.
        cluster.changes.trials[sweep.id, trial.number] = trial
    elif job.has_ended and job.state != job_pb2.JOB_STATE_SUCCEEDED:
        jobs.resume(cluster, job, job.spec, now)


def note_steps(cluster: Cluster, job: Job, block: StepBlock) -> None:
    """Notes the rungs that a trial reaches with these steps, for them to be judged."""
    if not (trial := job.trial) or trial.is_frozen:
        return
    progress.follow(trial, job)
    progress.note_evaluations(trial, job, block)
    if reached := progress.new_rungs(cluster.sweeps[trial.sweep_id].settings, trial, job, block):
        trial.rungs = [*trial.rungs, *reached]
        cluster.save_trial(job)


def judge(cluster: Cluster, job: Job, stop_reason: str, now: float) -> None:
    """Carries out the verdict on a trial's next rung."""
    trial = job.trial
    assert trial
    if other := progress.overtaken(cluster.sweeps[trial.sweep_id], trial, trial.judged_rungs):
        other.judged_rungs -= 1
        cluster.save_trial(cluster.jobs[other.job_id])
    trial.judged_rungs += 1
    if stop_reason and not job.has_ended and not job.cancel_requested:
        trial.stop_reason = stop_reason
        trial.rungs = trial.rungs[: trial.judged_rungs]
        jobs.cancel(cluster, job, now, stop_reason)
    cluster.save_trial(job)


def review(cluster: Cluster, sweep: Sweep, now: float) -> None:
    """Ends the sweep if it is over."""
    if sweep.has_ended:
        return
    if not sweep.error and (error := pacing.missing_metric_error(sweep)):
        give_up(cluster, sweep, error, now)
    if trial := pacing.runner_up(sweep):
        sweep.to_resume.append(trial.number)
        cluster.save_sweep(sweep)
    elif ending := pacing.ending(sweep):
        sweep.state, sweep.error = ending
        sweep.end_time = sweep.used_time = now
        cluster.save_sweep(sweep)


def cancel(cluster: Cluster, sweep: Sweep, now: float) -> None:
    if not sweep.has_ended:
        sweep.cancel_requested = True
        _cancel_trials(cluster, sweep, "Its sweep was cancelled.", now)
        review(cluster, sweep, now)


def give_up(cluster: Cluster, sweep: Sweep, error: str, now: float) -> None:
    """Makes the sweep fail once its trials have stopped."""
    sweep.error = error
    _cancel_trials(cluster, sweep, "Its sweep has failed.", now)


def resume(cluster: Cluster, sweep: Sweep) -> None:
    sweep.to_resume = [trial.number for trial in pacing.cut_short(sweep)]
    sweep.cancel_requested, sweep.error = False, ""
    sweep.state, sweep.end_time = job_pb2.JOB_STATE_QUEUED, None
    cluster.sweeps[sweep.id] = sweep
    cluster.save_sweep(sweep)


def delete(cluster: Cluster, sweep: Sweep, its_jobs: list[Job], now: float) -> None:
    cluster.sweeps[sweep.id] = sweep
    for job in its_jobs:
        jobs.delete(cluster, job, now)
    del cluster.sweeps[sweep.id]
    cluster.changes.delete_sweep(sweep)
    cluster.removals[sweep.id] = Removal(now, survivor=None)


def _cancel_trials(cluster: Cluster, sweep: Sweep, detail: str, now: float) -> None:
    cluster.save_sweep(sweep)
    for trial in sweep.trials:
        if not trial.has_ended:
            jobs.cancel(cluster, cluster.jobs[trial.job_id], now, detail)
