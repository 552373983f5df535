import json
import math
import statistics

import optuna
import pytest

from quadriga.coordinator.model.sweep import Trial
from quadriga.coordinator.sweeps import progress, study
from quadriga.v1 import job_pb2
from quadriga.wire.jobs.spec import parse_spec

RATE = {"optimizer.learning_rate": {"min": 1e-6, "max": 1.0, "log": True}}


def settings(parameters, **keys):
    job = {"task": "lm", "steps": 1, "batch_size": 1}
    return parse_spec(job | {"sweep": {"parameters": parameters, **keys}}).sweep


def tried(sweep, value_of=lambda _: 1.0):
    """Runs the trials one by one, and returns their parameters."""
    trials, known = [], {"sweep_id": "", "job_id": "", "metric": ""}
    for number in range(1, sweep.total + 1):
        (parameters,) = study.propose(sweep, trials, 1)
        result = {"state": job_pb2.TRIAL_STATE_COMPLETED, "value": value_of(parameters)}
        trials.append(Trial(number=number, parameters=parameters, **known, **result))
    return [trial.parameters for trial in trials]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_bayes_closes_in_on_the_optimum_within_sixteen_trials(mode, sign):
    def distance(parameters):
        return abs(math.log10(parameters["optimizer.learning_rate"]) + 5)

    sweep = settings(RATE, trials=16, mode=mode)
    later = tried(sweep, lambda parameters: sign * distance(parameters))[6:]
    # Half of all random draws are more than two decades away.
    assert statistics.median(map(distance, later)) < 1


def test_a_random_trial_depends_only_on_the_seed_and_its_number():
    sweep = settings(RATE, trials=5, method="random")
    assert tried(sweep) == study.propose(sweep, [], 5)
    assert tried(sweep) != tried(settings(RATE, trials=5, method="random", seed=1))


@pytest.mark.parametrize("method", ["grid", "random", "bayes"])
def test_no_setting_runs_twice(method):
    parameters = {"args.a": [True, 1], "args.b": {"min": 0.1, "max": 0.35, "step": 0.1}}
    found = tried(settings(parameters, trials=100, method=method))
    expected = [{"args.a": a, "args.b": b} for a in (True, 1) for b in (0.1, 0.2, 0.3)]
    assert sorted(map(json.dumps, found)) == sorted(map(json.dumps, expected))


def test_drawn_numbers_keep_their_type_and_range_and_are_short():
    parameters = {
        "args.layers": {"min": 2, "max": 64, "log": True},
        "optimizer.b2": {"min": 0.9999, "max": 0.99999},
        "optimizer.weight_decay": {"min": 0, "max": 1},
    }
    found = tried(settings(parameters, trials=8))
    assert len({each["optimizer.b2"] for each in found}) == 8
    for layers, b2, decay in (each.values() for each in found):
        assert (type(layers), 2 <= layers <= 64, 0.9999 <= b2 <= 0.99999) == (int, True, True)
        assert 0 < decay == round(decay, 3) < 1


def test_a_sample_of_a_vast_grid_costs_no_more_than_its_trials():
    sweep = settings({f"args.k{n}": list(range(30)) for n in range(30)}, trials=3, method="grid")
    assert len(set(map(json.dumps, tried(sweep)))) == 3


def test_the_verdicts_are_those_of_a_study_that_was_never_rebuilt():
    values = [5, 7, 3, 4, 3, 9, 2, 3, 2.5, 3.5, 1, 2.7, 2.2, 8]
    sweep, expected = settings(RATE, trials=16), []
    live = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(1, 4))
    for value in values:
        (trial := live.ask()).report(value, 1)
        expected.append(trial.should_prune())
    assert [study.should_stop(sweep, v, values[:n]) for n, v in enumerate(values)] == expected
    assert set(expected) == {True, False}


@pytest.mark.parametrize(
    ("steps", "eval_every", "rungs"),
    [(1600, 10, [100, 400]), (100, 10, [10, 40]), (100, 30, [30]), (100, 100, []), (100, 0, [])],
)
def test_rungs_lie_at_evaluations_before_the_last_step(steps, eval_every, rungs):
    assert progress.rung_steps(steps, eval_every) == rungs
