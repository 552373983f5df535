"""Turns a step's metrics into its line of the history, and its alerts into events."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from quadriga.train.core.errors import TrainingError
from quadriga.train.step.step_metrics import Alerts
from quadriga.v1 import job_pb2
from quadriga.wire import metric_names as names
from quadriga.wire.errors import listed

_DIAGNOSTICS = (names.PARAM_NORM, names.UPDATE_RATIO)


class StepRecord(NamedTuple):
    """One line of a job's history."""

    step: int
    time: float
    values: dict[str, float]


def history_values(metrics: Mapping[str, float], *, has_diagnostics: bool) -> dict[str, float]:
    """Leaves out what was not measured at this step."""
    values = {
        name: value
        for name, value in metrics.items()
        if has_diagnostics or name.partition("/")[0] not in _DIAGNOSTICS
    }
    if not values[names.SKIPPED]:
        del values[names.SKIPPED]
    if math.isnan(values.get(names.GRAD_NOISE_SCALE, 0.0)):
        del values[names.GRAD_NOISE_SCALE]
    return values


def job_event(kind: "job_pb2.JobEventKind.ValueType", step: int, message: str) -> job_pb2.JobEvent:
    event = job_pb2.JobEvent(kind=kind, step=step, message=message)
    event.time.GetCurrentTime()
    return event


def events_of(step: int, metrics: Mapping[str, float], alerts: Alerts) -> list[job_pb2.JobEvent]:
    if alerts.non_finite_in_a_row:
        message = f"Step {step} was skipped: {_what_is_non_finite(metrics)}."
        return [job_event(job_pb2.JOB_EVENT_KIND_NON_FINITE, step, message)]
    action = "; its update was skipped" if metrics.get(names.SKIPPED) else ""
    events = []
    if alerts.loss_spike:
        message = f"The loss spiked to {metrics[names.LOSS]:.4g} at step {step}{action}."
        events.append(job_event(job_pb2.JOB_EVENT_KIND_LOSS_SPIKE, step, message))
    if alerts.gradient_spike:
        norms = _layer_norms(metrics)
        where = f", most in {max(norms, key=norms.__getitem__)}" if norms else ""
        size = metrics[names.GRAD_NORM]
        message = f"The gradient norm spiked to {size:.4g} at step {step}{where}{action}."
        events.append(job_event(job_pb2.JOB_EVENT_KIND_GRADIENT_SPIKE, step, message))
    return events


def diverged(last: StepRecord, in_a_row: int) -> TrainingError:
    first = last.step - in_a_row + 1
    return TrainingError(
        f"Steps {first} to {last.step} were all non-finite, and none was applied. At step "
        f"{last.step}, {_what_is_non_finite(last.values)}. `quadriga explain ID --step {first}` "
        "names the examples and the layer."
    )


def _what_is_non_finite(metrics: Mapping[str, float]) -> str:
    layers = [layer for layer, norm in _layer_norms(metrics).items() if not math.isfinite(norm)]
    where = f", with a non-finite gradient in {listed(layers, 4)}" if layers else ""
    loss, norm = metrics[names.LOSS], metrics[names.GRAD_NORM]
    return f"the loss is {loss:.4g} and the gradient norm {norm:.4g}{where}"


def _layer_norms(metrics: Mapping[str, float]) -> dict[str, float]:
    prefix = f"{names.GRAD_NORM}/"
    return {n.removeprefix(prefix): v for n, v in metrics.items() if n.startswith(prefix)}
