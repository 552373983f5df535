"""The `sweep` section of a job file, and the space of settings that it spans."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from quadriga.wire import metric_names
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema
from quadriga.wire.jobs.schema import Bounds

MAX_TRIALS = 1_000
MAX_PARAMETERS = 32
# The choices of all parameters together. Each is checked as a job when the sweep is submitted.
MAX_CHOICES = 1_000
# One trial's parameters as JSON, so that a sweep with all its trials fits in a message.
MAX_PARAMETER_CHARS = 2_000
# Trials are first compared at the first evaluation at or after this share of their steps.
FIRST_RUNG_SHARE = 1 / 16
RANGE_KEYS = ("min", "max", "log", "step")

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    values: Sequence[Any]

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def samples(self) -> Sequence[Any]:
        return self.values

    def at(self, index: int) -> Any:
        return self.values[index]


@dataclass(frozen=True, kw_only=True)
class Range:
    """It is of integers if `min` is an int."""

    min: float
    max: float
    log: bool = False
    step: Annotated[float, Bounds(above=0)] | None = None

    @property
    def is_integer(self) -> bool:
        return isinstance(self.min, int)

    @property
    def size(self) -> float:
        if not self.step and not self.is_integer:
            return math.inf
        return int((_decimal(self.max) - _decimal(self.min)) / _decimal(self.step or 1)) + 1

    @property
    def samples(self) -> Sequence[float]:
        """Both ends, and the second value too, which tells whether all of them divide evenly."""
        if self.size == math.inf:
            return [self.min, self.max]
        return [self.at(index) for index in sorted({0, 1, int(self.size) - 1})]

    def at(self, index: int) -> float:
        return type(self.min)(_decimal(self.min) + index * _decimal(self.step or 1))


Dimension = Choices | Range


@dataclass(frozen=True, kw_only=True)
class SweepSpec:
    parameters: dict[str, Any]
    metric: str = metric_names.EVAL_LOSS
    mode: Literal["min", "max"] | None = None
    trials: Annotated[int, Bounds(at_least=1)] | None = None
    method: Literal["bayes", "random", "grid"] | None = None
    stop_early: bool | None = None
    seed: Annotated[int, Bounds(at_least=0, below=2**32)] = 0
    max_running: Annotated[int, Bounds(at_least=1, below=2**31)] | None = None

    @property
    def direction(self) -> Literal["min", "max"]:
        return self.mode or "min"

    @property
    def space(self) -> dict[str, Dimension]:
        return {
            key: Choices(values) if isinstance(values, list) else Range(**values)
            for key, values in self.parameters.items()
        }

    @property
    def size(self) -> float:
        """How many different settings there are."""
        sizes = [dimension.size for dimension in self.space.values()]
        return math.inf if math.inf in sizes else math.prod(sizes)

    @property
    def total(self) -> int:
        """How many trials it runs. No setting runs twice."""
        return int(min(self.trials or math.inf, self.size))

    def score(self, value: float | None) -> float:
        """Lower is better. It is infinite without a finite value."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.direction == "min" else -value


def completed_sweep(sweep: SweepSpec, types: Mapping[str, object]) -> SweepSpec:
    """Checks the section and fills in its defaults. `types` has each parameter's, or Any."""
    parameters = {
        key: _dimension(raw, f"sweep.parameters.{key}", types[key])
        for key, raw in sweep.parameters.items()
        if raw is not None
    }
    sweep = dataclasses.replace(
        sweep,
        parameters=parameters,
        mode=sweep.mode or metric_names.usual_mode(sweep.metric),
        method=sweep.method or ("bayes" if sweep.trials else "grid"),
    )
    _check_metric(sweep)
    _check_parameters(sweep)
    _check_count(sweep)
    return sweep


def _dimension(raw: object, where: str, wanted: object) -> list[Any] | dict[str, Any]:
    if isinstance(raw, list | tuple):
        return _choices(raw, where)
    if isinstance(raw, Mapping) and not raw.keys().isdisjoint(RANGE_KEYS):
        return _range(raw, where, wanted)
    advice = "Give a list of choices, as in [64, 128], or a range, as in {min: 0.1, max: 0.9}."
    is_nested = isinstance(raw, Mapping) and any(isinstance(v, list | dict) for v in raw.values())
    if isinstance(raw, Mapping) and is_nested and "values" not in raw:
        path = f"{where.removeprefix('sweep.parameters.')}.{next(iter(raw))}"
        advice += f" Write a nested key with dots, as in {path}."
    raise InputError(f"{where} is {reprlib.repr(raw)}. {advice}")


def _choices(raw: Sequence[Any], where: str) -> list[Any]:
    if not raw:
        raise InputError(f"{where} is an empty list. Give it at least one choice.")
    seen = set()
    for value in raw:
        try:
            text = json.dumps(value, sort_keys=True, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise InputError(
                f"{where} has {reprlib.repr(value)}. Use text, finite numbers, booleans, lists "
                "and mappings."
            ) from None
        if text in seen:
            raise InputError(f"{where} has {reprlib.repr(value)} twice. Keep one.")
        seen.add(text)
    return list(raw)


def _range(raw: Mapping[str, Any], where: str, wanted: object) -> dict[str, Any]:
    span = schema.read(Range, raw, f"{where}.")
    if wanted not in (int, float, Any):
        raise InputError(f"{where} is a range, but that key takes no number. List its choices.")
    if span.min >= span.max:
        raise InputError(f"{where} has min {raw['min']} and max {raw['max']}. min must be lower.")
    if not math.isfinite(span.max - span.min):
        raise InputError(f"{where} spans more than a float can hold. Narrow it.")
    if span.log and span.min <= 0:
        raise InputError(f"{where} has log: true, so its min must be above 0, not {raw['min']}.")
    if span.log and span.step:
        raise InputError(f"{where} has both log and step. Keep one, or list the choices.")
    numbers = {key: raw[key] for key in ("min", "max", "step") if raw.get(key) is not None}
    if wanted is int and any(number != int(number) for number in numbers.values()):
        raise InputError(f"{where} needs whole numbers, since that key takes no others.")
    is_integer = wanted is int or (
        wanted is Any and all(isinstance(number, int) for number in numbers.values())
    )
    if is_integer and wanted is Any and (span.min, span.max) == (0, 1):
        raise InputError(
            f"{where} would be only 0 or 1. Write max: 1.0 for the numbers between, or [0, 1]."
        )
    if is_integer and max(abs(span.min), abs(span.max)) > 2**53:
        raise InputError(f"{where} has integers beyond 2^53. Narrow it.")
    kind = int if is_integer else float
    keys: dict[str, Any] = {key: kind(number) for key, number in numbers.items()}
    if Range(**keys).size < 2:
        raise InputError(f"{where} has a step of {raw['step']}, which is wider than the range.")
    if span.step and Range(**keys).size > 2**53:
        raise InputError(f"{where} has a step of {raw['step']}, which is too fine. Leave it out.")
    return keys | {"log": span.log}


def _check_metric(sweep: SweepSpec) -> None:
    if not 0 < len(sweep.metric) <= metric_names.MAX_NAME_CHARS:
        raise InputError("sweep.metric must be the name of a metric, such as eval/loss.")
    if not sweep.mode:
        raise InputError(
            f"The name {sweep.metric!r} does not say whether higher or lower is better. Set "
            "sweep.mode to max or min."
        )


def _check_parameters(sweep: SweepSpec) -> None:
    space = sweep.space
    if not 0 < len(space) <= MAX_PARAMETERS:
        raise InputError(f"sweep.parameters has {len(space)} keys. Give 1 to {MAX_PARAMETERS}.")
    for key in space:
        if inner := next((other for other in space if other.startswith(f"{key}.")), None):
            raise InputError(f"sweep.parameters has both {key} and {inner}. Keep one.")
    if (
        count := sum(len(d.values) for d in space.values() if isinstance(d, Choices))
    ) > MAX_CHOICES:
        raise InputError(
            f"sweep.parameters lists {count:,} choices, and the limit is {MAX_CHOICES:,}. "
            "Use a range."
        )
    longest = {key: max(map(json.dumps, d.samples), key=len) for key, d in space.items()}
    if sum(len(key) + len(text) for key, text in longest.items()) > MAX_PARAMETER_CHARS:
        raise InputError(
            f"One trial's parameters may take {MAX_PARAMETER_CHARS:,} characters, and those of "
            "sweep.parameters take more. Put long values in files, and sweep over their names."
        )


def _check_count(sweep: SweepSpec) -> None:
    if sweep.method == "grid":
        for key, dimension in sweep.space.items():
            if dimension.size == math.inf:
                raise InputError(
                    f"sweep.parameters.{key} is a range, which no grid can cover. List its values "
                    "or give it a step, or else set sweep.trials with the method bayes or random."
                )
    elif not sweep.trials:
        raise InputError(f"sweep.trials is required with the method {sweep.method}.")
    if sweep.trials and sweep.trials > MAX_TRIALS:
        raise InputError(f"sweep.trials is {sweep.trials:,}. The limit is {MAX_TRIALS:,}.")
    if sweep.total > MAX_TRIALS:
        raise InputError(
            f"The grid of sweep.parameters has {sweep.total:,} trials, and the limit is "
            f"{MAX_TRIALS:,}. List fewer values, or set sweep.trials to run a sample of it."
        )


def _decimal(number: float) -> Decimal:
    """In binary, 0.1 + 0.2 would not be the 0.3 that a person means."""
    return Decimal(repr(number))
