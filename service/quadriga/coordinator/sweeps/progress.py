"""Reads a trial's standing off its job."""

import math

from quadriga.coordinator.model import lineage
from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.sweep import Sweep, Trial, TrialState
from quadriga.v1 import job_pb2
from quadriga.wire.errors import listed, suggest, without_frames
from quadriga.wire.jobs.sweep_spec import FIRST_RUNG_SHARE, SweepSpec
from quadriga.wire.step_blocks import StepBlock

# At each rung one trial in this many goes on, and the next rung is this many times as far.
REDUCTION_FACTOR = 4
# A trial can be judged again at a rung until it is this many times as far.
RECALL_FACTOR = 2
MAX_REASON_CHARS = 300


def follow(trial: Trial, job: Job) -> None:
    """Brings the trial up to date with its job."""
    if trial.is_frozen:
        return
    trial.value = _value(trial, job)
    trial.step, trial.steps = job.training.step, job.steps
    trial.lacks_metric = job.state == job_pb2.JOB_STATE_SUCCEEDED and trial.value is None
    trial.state, reason = _standing(trial, job)
    trial.reason = reason.partition("\n")[0][:MAX_REASON_CHARS]


def note_evaluations(trial: Trial, job: Job, block: StepBlock) -> None:
    """Keeps the evaluations whose checkpoint is the job's best, or may yet be reported as that."""
    if not job.spec.HasField("early_stopping") or not trial.metric.startswith("eval/"):
        return
    steps, values = block.column(trial.metric)
    known = dict(trial.evaluations) | dict(zip(steps.tolist(), values.tolist(), strict=True))
    best, newest = job.training.best_checkpoint, job.training.checkpoint
    trial.evaluations = [
        (step, value)
        for step, value in known.items()
        if not newest or step >= newest.step or (best and step == best.step)
    ]


def rung_steps(steps: int, eval_every: int) -> list[int]:
    """The evaluations at which a trial may be stopped. The last step is none of them."""
    if not steps or not eval_every:
        return []
    rungs, step = [], math.ceil(steps * FIRST_RUNG_SHARE / eval_every) * eval_every
    while step < steps:
        rungs.append(step)
        step *= REDUCTION_FACTOR
    return rungs


def new_rungs(
    sweep: SweepSpec, trial: Trial, job: Job, block: StepBlock
) -> list[tuple[int, float]]:
    """The rungs that these steps reach for the first time. After a rollback, that is none."""
    if not sweep.stop_early or trial.stop_reason or trial.is_spared:
        return []
    reached = []
    for rung in rung_steps(job.steps, job.spec.eval_every)[len(trial.rungs) :]:
        steps, values = block.after(rung - 1).column(trial.metric)
        if not len(steps):
            break
        # With `early_stopping`, a trial that is past its peak still has the peak as its result.
        earlier = (value for step, value in trial.evaluations if step < steps[0])
        reached.append((int(steps[0]), min([float(values[0]), *earlier], key=sweep.score)))
    return reached


def overtaken(sweep: Sweep, newcomer: Trial, rung: int) -> Trial | None:
    """The worst of the trials that have only just passed this rung, if the newcomer beats it.

    The first to arrive has no rival, and would otherwise go on however bad it is.
    """

    def score(trial: Trial) -> float:
        return sweep.settings.score(trial.rungs[rung][1])

    recent = (
        trial
        for trial in sweep.trials
        if trial.state == job_pb2.TRIAL_STATE_RUNNING
        and trial.judged_rungs == len(trial.rungs) == rung + 1
        and trial.step < min(RECALL_FACTOR * trial.rungs[rung][0], trial.steps)
        and not (trial.stop_reason or trial.is_spared or trial.is_frozen)
    )
    worst = max(recent, key=score, default=None)
    return worst if worst and score(newcomer) < score(worst) else None


def _value(trial: Trial, job: Job) -> float | None:
    """The newest value, or with `early_stopping` that of the checkpoint which is the result."""
    newest, best = job.training.metrics.get(trial.metric), job.training.best_checkpoint
    if job.state == job_pb2.JOB_STATE_SUCCEEDED and best:
        return dict(trial.evaluations).get(best.step, newest)
    return newest


def _standing(trial: Trial, job: Job) -> tuple[TrialState, str]:
    if job.state == job_pb2.JOB_STATE_QUEUED:
        return job_pb2.TRIAL_STATE_QUEUED, ""
    if job.state == job_pb2.JOB_STATE_RUNNING:
        return job_pb2.TRIAL_STATE_RUNNING, ""
    if job.state == job_pb2.JOB_STATE_FAILED:
        has_diverged = lineage.has_diverged(job)
        state = job_pb2.TRIAL_STATE_DIVERGED if has_diverged else job_pb2.TRIAL_STATE_FAILED
        return state, without_frames(job.error)
    if job.state == job_pb2.JOB_STATE_CANCELLED and not trial.stop_reason:
        return job_pb2.TRIAL_STATE_CANCELLED, ""
    if trial.value is not None and not math.isfinite(trial.value):
        return job_pb2.TRIAL_STATE_DIVERGED, f"Its {trial.metric} is {trial.value}."
    if job.state == job_pb2.JOB_STATE_CANCELLED:
        return job_pb2.TRIAL_STATE_STOPPED, trial.stop_reason
    if trial.value is None:
        return job_pb2.TRIAL_STATE_FAILED, _missing_metric(trial.metric, job)
    return job_pb2.TRIAL_STATE_COMPLETED, ""


def _missing_metric(metric: str, job: Job) -> str:
    names = sorted(job.training.metrics)
    evaluated = [name for name in names if name.startswith("eval/")]
    if metric.startswith("eval/") and not evaluated:
        advice = "Give the task evaluation data, or set sweep.metric to loss."
    elif (advice := suggest(metric, names)).startswith("Use"):
        advice = f"Set sweep.metric to one of {listed(evaluated or names)}."
    return f"It never reported {metric}. {advice}"
