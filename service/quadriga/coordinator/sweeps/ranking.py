"""Ranks a sweep's trials. Only values at the same stage of training are compared."""

import math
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
    sign = 1 if sweep.settings.direction == "min" else -1

    def key(trial: Trial) -> tuple[int, int, float, int]:
        group, value = _GROUPS[trial.state], trial.value
        score = sign * value if value is not None and math.isfinite(value) else math.inf
        return group, -len(trial.rungs) if group else 0, score, trial.number

    return sorted((trial for trial in sweep.trials if not trial.is_deleted), key=key)


def best(sweep: Sweep) -> Trial | None:
    """The completed trial with the best value, and of equals the one that was made first."""
    return next((t for t in ranked(sweep) if t.state == job_pb2.TRIAL_STATE_COMPLETED), None)


def counts(sweep: Sweep) -> Counter[str]:
    """Counts the trials by the name of their state."""
    states = Counter(trial.state for trial in sweep.trials if not trial.is_deleted)
    return Counter({trial_state_name(state): count for state, count in sorted(states.items())})
