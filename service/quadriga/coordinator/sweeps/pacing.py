"""Decides how many trials a sweep starts next, and when and how it ends."""

from collections import Counter
from typing import NamedTuple

from quadriga.coordinator.model.demand import demand_of
from quadriga.coordinator.model.entities import JobState
from quadriga.coordinator.model.sweep import Sweep, Trial
from quadriga.coordinator.sweeps import ranking
from quadriga.v1 import job_pb2
from quadriga.wire.jobs.sweep_spec import MAX_TRIALS

# One more trial waits in the queue for every so many that run, since several may end at once.
RUNNING_PER_QUEUED = 8
FIRST_BATCH = 4
# Optuna's work for one sweep holds up the others for no more trials than this.
MAX_BATCH = 32
# When this many trials have succeeded without the metric, and none has it, the rest are not run.
TRIALS_WITHOUT_METRIC = 3


class Ending(NamedTuple):
    state: JobState
    error: str = ""


def trials_wanted(sweep: Sweep, free_devices: int) -> int:
    """How many trials to queue now.

    One is always queued, so a device that comes free finds work. Few are, so that each is chosen
    from the most results. Free devices may not suit the trials, so those for them come in batches,
    which double as long as all have started.
    """
    states = Counter(trial.state for trial in sweep.trials)
    queued, running = states[job_pb2.TRIAL_STATE_QUEUED], states[job_pb2.TRIAL_STATE_RUNNING]
    wanted = 1 + running // RUNNING_PER_QUEUED - queued
    if not queued:
        room = free_devices // demand_of(sweep.spec).fewest
        wanted = max(wanted, min(room, max(running, FIRST_BATCH)))
    return max(0, min(wanted, trials_allowed(sweep), MAX_BATCH))


def trials_allowed(sweep: Sweep) -> int:
    """The most trials that may be queued now."""
    if sweep.has_ended or sweep.cancel_requested or sweep.error:
        return 0
    most = sweep.settings.max_running or MAX_TRIALS
    return max(0, min(_trials_left(sweep), most - sum(not t.has_ended for t in sweep.trials)))


def missing_metric_error(sweep: Sweep) -> str:
    """Says why the sweep is to be given up, if its metric seems to be misnamed."""
    lacking = [trial for trial in sweep.trials if trial.lacks_metric]
    is_sure = len(lacking) >= TRIALS_WITHOUT_METRIC or (lacking and _is_done(sweep))
    if not is_sure or any(trial.value is not None for trial in sweep.trials):
        return ""
    return f"No trial can be ranked. {_named_reason(lacking[0])}"


def runner_up(sweep: Sweep) -> Trial | None:
    """The stopped trial that is to go on, because all that beat it have failed or none is best."""
    if sweep.cancel_requested or sweep.error or not _is_done(sweep):
        return None
    candidates = ranking.ranked(sweep)
    if ranking.best(sweep):
        leaders = enumerate(ranking.rung_leaders(sweep), 1)
        unbeaten = {trial.number for rung, trial in leaders if len(trial.rungs) == rung}
        candidates = [trial for trial in candidates if trial.number in unbeaten]
    stopped = (trial for trial in candidates if trial.state == job_pb2.TRIAL_STATE_STOPPED)
    return next((trial for trial in stopped if not trial.is_spared), None)


def ending(sweep: Sweep) -> Ending | None:
    """How the sweep ends, or None if it goes on."""
    if not all(trial.has_ended for trial in sweep.trials):
        return None
    if sweep.error:
        return Ending(job_pb2.JOB_STATE_FAILED, sweep.error)
    counts, best = ranking.counts(sweep), ranking.best(sweep)
    if sweep.cancel_requested and (_trials_left(sweep) or counts["cancelled"] or not best):
        return Ending(job_pb2.JOB_STATE_CANCELLED)
    if _trials_left(sweep):
        return None
    if best:
        return Ending(job_pb2.JOB_STATE_SUCCEEDED)
    if not (first := next((trial for trial in sweep.trials if trial.has_failed), None)):
        return Ending(job_pb2.JOB_STATE_CANCELLED)
    tally = ", ".join(f"{count} {name}" for name, count in counts.items()) or "all were deleted"
    return Ending(job_pb2.JOB_STATE_FAILED, f"No trial completed: {tally}. {_named_reason(first)}")


def cut_short(sweep: Sweep) -> list[Trial]:
    """The trials that go on when the sweep is resumed."""
    states = [job_pb2.TRIAL_STATE_CANCELLED]
    if sweep.state == job_pb2.JOB_STATE_FAILED:
        states.append(job_pb2.TRIAL_STATE_FAILED)
    return [
        trial
        for trial in sweep.trials
        if trial.state in states or trial.number in sweep.to_resume
        if not (trial.is_deleted or trial.is_frozen or trial.is_invalid or trial.lacks_metric)
    ]


def _trials_left(sweep: Sweep) -> int:
    return sweep.settings.total - len(sweep.trials) + len(sweep.to_resume)


def _is_done(sweep: Sweep) -> bool:
    return not _trials_left(sweep) and all(trial.has_ended for trial in sweep.trials)


def _named_reason(trial: Trial) -> str:
    return f"Trial {trial.number} (job {trial.job_id}): {trial.reason}"
