"""Asks Optuna which settings to try, and which trials to stop.

Each question builds a study from the trials that it is given, so Optuna keeps no state that a
restart could lose. Importing Optuna is slow, so only a thread that has a question imports this.
"""

import itertools
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from quadriga.coordinator.model.sweep import Trial
from quadriga.coordinator.sweeps.progress import REDUCTION_FACTOR
from quadriga.v1 import job_pb2
from quadriga.wire.jobs.sweep_spec import Choices, Dimension, Parameters, Range, SweepSpec

# Optuna's default of 10 random trials before it learns would be most of a small sweep.
MIN_RANDOM_TRIALS, MAX_RANDOM_TRIALS = 4, 10
# How often a setting that has been tried is drawn again.
REDRAWS = 8
# A drawn number has few digits, so that what is shown can be typed again. A large sweep needs more.
DIGITS, LARGE_SWEEP_DIGITS, LARGE_SWEEP_TRIALS = 4, 6, 100

_DIRECTIONS: dict[str, Any] = {"min": "minimize", "max": "maximize"}
# Where SuccessiveHalvingPruner notes the value with which a trial reached its first rung.
_RUNG_ATTRIBUTE = "completed_rung_0"

optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose(sweep: SweepSpec, trials: Sequence[Trial], count: int) -> list[Parameters]:
    """Returns the parameters of the next `count` trials, none of which has been tried."""
    space = sweep.space
    if sweep.method == "grid":
        indices = itertools.islice(_grid_order(sweep), len(trials), len(trials) + count)
        return [_grid_point(space, index) for index in indices]
    distributions = {key: _distribution(dimension) for key, dimension in space.items()}
    study = optuna.create_study(direction=_DIRECTIONS[sweep.direction])
    if sweep.method == "bayes":
        told = (t for t in trials if t.state != job_pb2.TRIAL_STATE_CANCELLED)
        draws = {key: _drawing(dimension) for key, dimension in space.items()}
        study.add_trials(_frozen(trial, draws, distributions) for trial in told)
    tried, proposed = {_identity(trial.parameters) for trial in trials}, []
    for number in range(len(trials), len(trials) + count):
        for candidate in _candidates(sweep, study, distributions, number):
            if _identity(candidate) not in tried:
                break
        proposed.append(candidate)
        tried.add(_identity(candidate))
    return proposed


def should_stop(sweep: SweepSpec, value: float, others: Sequence[float]) -> bool:
    """Whether a trial stops at a rung that the other trials have reached with these values."""
    if not math.isfinite(value):
        return True
    pruner = optuna.pruners.SuccessiveHalvingPruner(1, REDUCTION_FACTOR)
    study = optuna.create_study(direction=_DIRECTIONS[sweep.direction], pruner=pruner)
    study.add_trials(
        create_trial(state=TrialState.PRUNED, system_attrs={_RUNG_ATTRIBUTE: other})
        for other in others
    )
    trial = study.ask()
    trial.report(value, step=1)
    return trial.should_prune()


def _candidates(
    sweep: SweepSpec, study: optuna.Study, distributions: dict[str, BaseDistribution], number: int
) -> Iterator[Parameters]:
    """Yields the sampler's choice, then random ones, and then, if they are finite, all."""
    space, seeds = sweep.space, random.Random(f"{sweep.seed}/{number}")
    digits = DIGITS if sweep.total <= LARGE_SWEEP_TRIALS else LARGE_SWEEP_DIGITS
    for draw in range(REDRAWS):
        if sweep.method == "bayes" and not draw:
            random_trials = min(max(sweep.total // 4, MIN_RANDOM_TRIALS), MAX_RANDOM_TRIALS)
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=random_trials, constant_liar=True, seed=seeds.getrandbits(32)
            )
        else:
            study.sampler = optuna.samplers.RandomSampler(seeds.getrandbits(32))
        drawn = study.ask(distributions).params
        yield {key: _value(space[key], drawn[key], digits) for key in space}
    if sweep.size < math.inf:
        yield from (_grid_point(space, index) for index in _grid_order(sweep))


def _frozen(
    trial: Trial, draws: dict[str, Callable[[Any], Any]], distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    """Optuna ranks pruned trials by their rung and value, and those with neither last."""
    state, value, reached = TrialState.PRUNED, None, {}
    if trial.state == job_pb2.TRIAL_STATE_COMPLETED:
        state, value = TrialState.COMPLETE, trial.value
    elif not trial.has_failed:
        if trial.rungs:  # Also one that still runs, which has told as much as a stopped one.
            reached = {len(trial.rungs): trial.rungs[-1][1]}
        else:
            state = TrialState.RUNNING
    return create_trial(
        state=state,
        value=value,
        intermediate_values=reached,
        params={key: draw(trial.parameters[key]) for key, draw in draws.items()},
        distributions=distributions,
    )


def _distribution(dimension: Dimension) -> BaseDistribution:
    """Choices and steps are drawn by their index."""
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.step:
        return IntDistribution(0, int(dimension.size) - 1)
    if dimension.is_integer:
        return IntDistribution(int(dimension.min), int(dimension.max), dimension.log)
    return FloatDistribution(dimension.min, dimension.max, dimension.log)


def _value(dimension: Dimension, drawn: Any, digits: int) -> Any:
    if isinstance(dimension, Choices) or dimension.step:
        return dimension.at(drawn)
    return drawn if dimension.is_integer else _rounded(dimension, drawn, digits)


def _drawing(dimension: Dimension) -> Callable[[Any], Any]:
    """Returns the inverse of `_value`."""
    if isinstance(dimension, Choices):
        # Comparing values would take true for 1.
        indices = {_identity(choice): index for index, choice in enumerate(dimension.values)}
        return lambda value: indices[_identity(value)]
    if step := dimension.step:
        first, last = dimension.min, int(dimension.size) - 1
        return lambda value: min(round((value - first) / step), last)
    return lambda value: value


def _rounded(span: Range, number: float, digits: int) -> float:
    scale = min(span.max - span.min, number if span.log else math.inf)
    rounded = round(number, digits - 1 - math.floor(math.log10(scale)))
    return float(min(max(rounded, span.min), span.max))


def _grid_order(sweep: SweepSpec) -> Iterator[int]:
    """Successive halving stops no trial that beats all before it, so it needs them shuffled."""
    size = int(sweep.size)
    if sweep.total == size and not sweep.stop_early:
        yield from range(size)
        return
    shuffle, seen = random.Random(sweep.seed), set[int]()
    while len(seen) < size:
        if (index := shuffle.randrange(size)) not in seen:
            seen.add(index)
            yield index


def _grid_point(space: dict[str, Dimension], index: int) -> Parameters:
    """The last parameter varies fastest."""
    places = {}
    for key, dimension in reversed(space.items()):
        index, places[key] = divmod(index, int(dimension.size))
    return {key: dimension.at(places[key]) for key, dimension in space.items()}


def _identity(value: object) -> str:
    return json.dumps(value, sort_keys=True)
