import re

import pytest

from quadriga.wire.errors import InputError
from quadriga.wire.jobs.job_file import load_job
from quadriga.wire.jobs.spec_message import spec_from_message, spec_to_message
from quadriga.wire.jobs.sweep_spec import Choices, Range
from quadriga.wire.jobs.trial_specs import probes, trial_spec

JOB = "task: lm\nsteps: 100\nbatch_size: 8\nargs: {data: a.txt}\n"
SWEEP = """\
sweep:
  metric: eval/loss
  trials: 16
  parameters:
    optimizer.learning_rate: {min: 1e-4, max: 1e-1, log: true}
    args.width: [64, 128]
"""
RATE = "optimizer.learning_rate"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(text)
        return load_job(tmp_path / "job.yaml", overrides)

    return load


def test_a_sweep_is_read_with_its_defaults_and_travels_unchanged(load):
    spec = load(JOB + SWEEP, "eval_every=10")
    sweep = spec.sweep
    assert (sweep.mode, sweep.method, sweep.stop_early, sweep.total) == ("min", "bayes", True, 16)
    assert sweep.space == {
        RATE: Range(min=1e-4, max=0.1, log=True),
        "args.width": Choices([64, 128]),
    }
    assert spec_from_message(spec_to_message(spec)) == spec
    assert probes(sweep) == [{RATE: 1e-4, "args.width": 64}, {RATE: 0.1, "args.width": 128}]


@pytest.mark.parametrize(
    "parameters", [{RATE: 0.5, "args.model.width": 3}, {"steps": 7}, {"batch_size": 2, "seed": 3}]
)
def test_a_trial_is_the_job_that_a_person_would_write(load, parameters):
    listed = {key: [value] for key, value in parameters.items()}
    spec = load(f"{JOB}sweep: {{parameters: {listed}}}")
    spec = spec_from_message(spec_to_message(spec))
    assert trial_spec(spec, parameters) == load(JOB, *(f"{k}={v}" for k, v in parameters.items()))


def test_stop_early_gets_the_evaluations_that_it_needs_only_if_it_is_asked_for(load):
    unasked, asked = load(JOB + SWEEP), load(JOB + SWEEP, "sweep.stop_early=true")
    assert (unasked.sweep.stop_early, unasked.eval_every) == (False, None)
    assert spec_from_message(spec_to_message(unasked)) == unasked
    assert trial_spec(asked, {}).eval_every == 7
    assert load(JOB + SWEEP, "sweep.stop_early=true", "eval_every=50").eval_every == 50
    with pytest.raises(InputError, match="a job with epochs needs eval_every"):
        load(JOB + SWEEP, "sweep.stop_early=true", "epochs=2")


def test_a_range_with_other_words_is_not_taken_for_a_nested_key(load):
    with pytest.raises(InputError, match=r"as in \{min: 0.1, max: 0.9\}.$"):
        load(JOB + SWEEP, "sweep.parameters.args.x={low: 1, high: 2}")


def test_choices_are_read_by_their_keys_type_and_may_stand_in_for_a_required_key(load):
    parameters = "{env.V: [1.10, 2], deterministic: [yes, no], batch_size: [4, 8]}"
    sweep = load(f"task: lm\nsteps: 1\nsweep: {{parameters: {parameters}}}").sweep
    assert list(sweep.parameters.values()) == [["1.10", "2"], [True, False], [4, 8]]
    assert (sweep.method, sweep.total) == ("grid", 8)


def test_set_reaches_the_section_and_fixes_a_swept_key(load):
    changes = [f"sweep.parameters.{RATE}.max=1e-2", "sweep.parameters.args.depth=[1,2]"]
    spec = load(JOB + SWEEP, "sweep.trials=3", "args.width=32", *changes)
    assert (spec.sweep.total, spec.args["width"]) == (3, 32)
    assert spec.sweep.space == {
        RATE: Range(min=1e-4, max=0.01, log=True),
        "args.depth": Choices([1, 2]),
    }
    assert load(JOB + SWEEP, "sweep=null") == load(JOB)
    fixed = ("args.width=32", f"{RATE}=0.5")
    assert load(JOB + SWEEP, *fixed) == load(JOB, *fixed)


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ("optimizer.learning_rte: [1]", "'optimizer.learning_rte'. Did you mean 'learning_rate'?"),
        ("learning_rate: [1]", "Did you mean 'optimizer.learning_rate'?"),
        ("optimizer: {learning_rate: [1]}", "with dots, as in optimizer.learning_rate"),
        ("steps.x: [1]", "steps has no keys"),
        ("args.data.x: [1]", "args.data is not a mapping"),
        ("priority: [1, 2]", "All trials have the same priority"),
        ("args.x: 3", "sweep.parameters.args.x is 3. Give a list"),
        ("args.x: {values: [1]}", "Give a list of choices"),
        ("args.x: []", "args.x is an empty list"),
        ("args.x: [1, 1]", "args.x has 1 twice"),
        ("args.x: [.nan]", "finite numbers"),
        ("args.x: {min: 2, max: 1}", "min must be lower"),
        ("args.x: {min: 2}", "'sweep.parameters.args.x.max' is required"),
        ("args.x: {min: 0, max: 1}", "would be only 0 or 1"),
        ("args.x: {min: 0.0, max: 1, log: true}", "min must be above 0"),
        ("args.x: {min: 1, max: 2, step: 5}", "wider than the range"),
        ("seed: {min: 0.5, max: 3}", "needs whole numbers"),
        ("optimizer.name: {min: 1, max: 3}", "takes no number"),
        ("optimizer.name: [sgd, adam]", 'optimizer.name="adam": optimizer.name cannot be'),
        ("ema: {min: 0.5, max: 1}", "ema is 1.0. It must be below 1"),
        ("microbatch_size: [1, 8], batch_size: [4, 8]", "microbatch_size=8, batch_size=4"),
        ("optimizer: [{}], optimizer.b1: [0.5]", "has both optimizer and optimizer.b1"),
        (f"args.x: [{'a' * 2001}]", "may take 2,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_parameter_is_refused_by_name(load, parameter, message):
    with pytest.raises(InputError, match=rf"job\.yaml: .*{re.escape(message)}"):
        load(f"{JOB}sweep: {{trials: 4, parameters: {{{parameter}}}}}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trials=1001"], "The limit is 1,000"),
        (["method=grid"], "is a range, which no grid can cover"),
        (["trials=null", "method=random"], "sweep.trials is required"),
        (["trials=null", "parameters={seed: {min: 1, max: 4e9}}"], "has 4,000,000,000 trials"),
        (["metric=eval/score"], "Set sweep.mode"),
        (["parameters={}"], "has 0 keys"),
        (["trails=3"], "Did you mean 'trials'?"),
    ],
)
def test_a_bad_section_is_refused(load, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(JOB + SWEEP, *(f"sweep.{override}" for override in overrides))
