"""Ranks a sweep's trials. Only values at the same stage of training are compared."""

from collections import Counter

from quadriga.coordinator.model.sweep import Sweep, Trial, trial_state_name
from quadriga.v1 import job_pb2

_GROUPS = {
    job_pb2.TRIAL_STATE_COMPLETED: 0,
    job_pb2.TRIAL_STATE_RUNNING: 1,
    job_pb2.TRIAL_STATE_STOPPED: 1,
    job_pb2.TRIAL_STATE_CANCELLED: 1,
    job_pb2.TRIAL_STATE_QUEUED: 1,
    job_pb2.TRIAL_STATE_DIVERGED: 2,
    job_pb2.TRIAL_STATE_FAILED: 2,
}


def ranked(sweep: Sweep) -> list[Trial]:
    """The completed trials by value, then the others by the rungs that they reached and value."""

    def key(trial: Trial) -> tuple[int, int, float, int]:
        group, score = _GROUPS[trial.state], sweep.settings.score(trial.value)
        return group, -len(trial.rungs) if group else 0, score, trial.number

    return sorted((trial for trial in sweep.trials if not trial.is_deleted), key=key)


def best(sweep: Sweep) -> Trial | None:
    """The completed trial with the best value, and of equals the one that was made first."""
    return next((t for t in ranked(sweep) if t.state == job_pb2.TRIAL_STATE_COMPLETED), None)


def rung_leaders(sweep: Sweep) -> list[Trial]:
    """The best trial at each rung, among those that have not failed since."""
    trials, leaders = [trial for trial in sweep.trials if not trial.has_failed], list[Trial]()
    while trials := [trial for trial in trials if len(trial.rungs) > len(leaders)]:
        leaders.append(min(trials, key=lambda t: sweep.settings.score(t.rungs[len(leaders)][1])))
    return leaders


def counts(sweep: Sweep) -> Counter[str]:
    """Counts the trials by the name of their state."""
    states = Counter(trial.state for trial in sweep.trials if not trial.is_deleted)
    return Counter({trial_state_name(state): count for state, count in sorted(states.items())})
