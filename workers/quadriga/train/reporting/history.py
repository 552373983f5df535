"""Turns a step's readings into its line of the history, and into events."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from quadriga.train.step.step_metrics import Signal
from quadriga.v1 import job_pb2
from quadriga.wire import metric_names as names

_OCCASIONAL = (names.PARAM_NORM, names.UPDATE_RATIO)
_SIGNALS = frozenset(Signal)


class StepRecord(NamedTuple):
    step: int
    time: float
    values: dict[str, float]

    def as_dict(self) -> dict[str, float]:
        return {names.STEP: self.step, names.TIME: self.time, **self.values}


class Event(NamedTuple):
    kind: "job_pb2.JobEventKind.ValueType"
    message: str


def history_values(readings: Mapping[str, float], *, has_diagnostics: bool) -> dict[str, float]:
    """Leaves out what was not measured at this step."""
    values = {
        name: value
        for name, value in readings.items()
        if name not in _SIGNALS and (has_diagnostics or name.partition("/")[0] not in _OCCASIONAL)
    }
    if not values[names.SKIPPED]:
        del values[names.SKIPPED]
    if math.isnan(values.get(names.GRAD_NOISE_SCALE, 0.0)):
        del values[names.GRAD_NOISE_SCALE]
    return values


def events_of(step: int, readings: Mapping[str, float]) -> list[Event]:
    if readings[Signal.NON_FINITE_IN_A_ROW]:
        message = f"Step {step} was skipped: {what_is_non_finite(readings)}."
        return [Event(job_pb2.JOB_EVENT_KIND_NON_FINITE, message)]
    action = "; its update was skipped" if readings[names.SKIPPED] else ""
    events = []
    if readings[Signal.LOSS_SPIKE]:
        message = f"The loss spiked to {readings[names.LOSS]:.4g} at step {step}{action}."
        events.append(Event(job_pb2.JOB_EVENT_KIND_LOSS_SPIKE, message))
    if readings[Signal.GRADIENT_SPIKE]:
        norms = _layer_norms(readings)
        where = f", most in {max(norms, key=norms.__getitem__)}" if norms else ""
        size = readings[names.GRAD_NORM]
        message = f"The gradient norm spiked to {size:.4g} at step {step}{where}{action}."
        events.append(Event(job_pb2.JOB_EVENT_KIND_GRADIENT_SPIKE, message))
    return events


def what_is_non_finite(readings: Mapping[str, float]) -> str:
    layers = [layer for layer, norm in _layer_norms(readings).items() if not math.isfinite(norm)]
    more = f" and {len(layers) - 4} more" if len(layers) > 4 else ""
    where = f", with a non-finite gradient in {', '.join(layers[:4])}{more}" if layers else ""
    loss, norm = readings[names.LOSS], readings[names.GRAD_NORM]
    return f"the loss is {loss:.4g} and the gradient norm {norm:.4g}{where}"


def _layer_norms(readings: Mapping[str, float]) -> dict[str, float]:
    prefix = f"{names.GRAD_NORM}/"
    return {n.removeprefix(prefix): v for n, v in readings.items() if n.startswith(prefix)}
