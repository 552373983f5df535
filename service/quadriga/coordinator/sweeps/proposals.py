"""Turns Optuna's answers into jobs and verdicts. Asking it blocks, so use a thread."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from quadriga.coordinator.model.sweep import Sweep, Trial
from quadriga.v1 import spec_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import MAX_NAME_LENGTH
from quadriga.wire.jobs.spec_message import spec_from_message, spec_to_message
from quadriga.wire.jobs.sweep_spec import Parameters, SweepSpec
from quadriga.wire.jobs.trial_specs import trial_spec


class Proposal(NamedTuple):
    parameters: Parameters
    spec: spec_pb2.JobSpec
    # Why these parameters make no valid job. Then `spec` is without them.
    error: str = ""


def next_trials(spec: spec_pb2.JobSpec, trials: Sequence[Trial], count: int) -> list[Proposal]:
    from quadriga.coordinator.sweeps import study

    job, proposals = spec_from_message(spec), []
    assert job.sweep
    for number, parameters in enumerate(study.propose(job.sweep, trials, count), len(trials) + 1):
        name = f"{job.name[: MAX_NAME_LENGTH - 5]}-{number}"
        named = dataclasses.replace(job, name=name, sweep=None)
        try:
            proposals.append(Proposal(parameters, spec_to_message(trial_spec(named, parameters))))
        except InputError as error:  # Only the corners were checked when it was submitted.
            proposals.append(Proposal(parameters, spec_to_message(named), str(error)))
    return proposals


def rivals(sweep: Sweep, trial: Trial) -> list[float]:
    """The others' values at the trial's next rung. One that has failed holds nobody back."""
    rung = trial.judged_rungs
    others = (t for t in sweep.trials if t.number != trial.number and not t.has_failed)
    values = (other.rungs[rung][1] for other in others if len(other.rungs) > rung)
    return [value for value in values if math.isfinite(value)]


def stop_reason(settings: SweepSpec, step: int, value: float, others: Sequence[float]) -> str:
    """Says why a trial stops at a rung. It is empty if the trial goes on."""
    from quadriga.coordinator.sweeps import study

    if not study.should_stop(settings, value, others):
        return ""
    finding = f"Its sweep stopped it early: at step {step}, its {settings.metric} of {value:.4g}"
    if not math.isfinite(value):
        return f"{finding} was not finite."
    ahead = sum(settings.score(other) < settings.score(value) for other in others)
    return f"{finding} ranked {ahead + 1} of {len(others) + 1}."
