"""Works out how each step of a job was made, and the step at which to fork it by default."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from quadriga.coordinator.model.entities import Attempt, Job
from quadriga.coordinator.model.fork import Leg, Software
from quadriga.v1 import job_pb2
from quadriga.wire import metric_names
from quadriga.wire.jobs.spec_message import set_fields

_SIZE_KEYS = ("devices", "min_devices", "max_devices")


def legs_up_to(job: Job, step: int) -> list[Leg]:
    """Lists the legs of the job's history as it stands. Steps that were rolled back have none."""
    standing: list[Attempt] = []
    for attempt in job.attempts:
        if attempt.started and not attempt.is_replay:
            standing = [past for past in standing if past.restored_step < attempt.restored_step]
            standing.append(attempt)
    ends = [*(attempt.restored_step for attempt in standing[1:]), step]
    own = [_leg(job, attempt, end) for attempt, end in zip(standing, ends, strict=False)]
    legs: list[Leg] = []
    for leg in (*(job.fork.legs if job.fork else ()), *own):
        if leg.after_step < step:
            software = [used for used in leg.software if used.after_step < step]
            cut = replace(leg, last_step=min(leg.last_step, step), software=software)
            legs.append(_joined(legs.pop(), cut) if legs and _is_alike(legs[-1], leg) else cut)
    return legs


def newest_step(job: Job) -> int:
    """A checkpoint may be ahead of the history, as after an error in its step's evaluation."""
    saved = job.training.checkpoint
    return max(job.training.step, saved.step if saved else 0)


def has_diverged(job: Job) -> bool:
    return job.state == job_pb2.JOB_STATE_FAILED and not _is_finite(job.training.metrics)


def step_before_divergence(recent: Sequence[job_pb2.StepMetrics]) -> int:
    """Returns the newest step whose weights went on to give an ordinary loss.

    Non-finite steps change nothing, but the steps before them may have ruined the weights. A loss
    is ordinary if it is no higher than the first of `recent`, or near the lowest.
    """
    losses = {row.step: row.values[metric_names.LOSS] for row in recent if _is_finite(row.values)}
    if not losses:
        return recent[0].step - 1 if recent else 0
    lowest = min(losses.values())
    bound = max(losses[min(losses)], lowest + abs(lowest))
    return max(step for step, loss in losses.items() if loss <= bound) - 1


def _is_alike(one: Leg, other: Leg) -> bool:
    return (one.spec, one.bundle_digest) == (other.spec, other.bundle_digest)


def _joined(first: Leg, second: Leg) -> Leg:
    runs = groupby([*first.software, *second.software], attrgetter("versions", "device_kind"))
    return replace(second, after_step=first.after_step, software=[next(run) for _, run in runs])


def _is_finite(values: Mapping[str, float]) -> bool:
    names = (metric_names.LOSS, metric_names.GRAD_NORM)
    return all(math.isfinite(values.get(name, 0.0)) for name in names)


def _leg(job: Job, attempt: Attempt, last_step: int) -> Leg:
    spec, setup = set_fields(job.spec), job.training.setup
    for attempts, before in reversed(job.resumed_keys):
        if attempts >= attempt.number:
            spec |= before
    assert setup
    place = {
        key: value for key, value in spec.get("resources", {}).items() if key not in _SIZE_KEYS
    }
    spec["resources"] = place | {"devices": attempt.device_count}
    if not setup.has_collectives:
        spec["microbatch_size"] = attempt.microbatch_size or setup.microbatch_size or None
    # The spec's folder may have gained checkpoints, and an earlier spec's is from before a move.
    spec["init_from"] = setup.init_from or job.spec.init_from or None
    spec = {key: value for key, value in spec.items() if value is not None}
    after = attempt.restored_step
    software = [Software(after, attempt.versions, attempt.device_kind)]
    return Leg(after, last_step, spec, job.bundle_digest, setup.has_collectives, software)
