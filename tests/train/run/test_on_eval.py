import contextlib
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from quadriga.train import Collect, Image, Task, TaskError, Text, load_params
from quadriga.train.core.gang import Gang
from quadriga.train.parallel import local_copy
from quadriga.train.reporting.reporter import Reporter
from quadriga.train.run.assignment import Attempt
from quadriga.train.run.attempt import run_attempt
from quadriga.train.run.eval_checks import check_evaluation
from quadriga.train.run.stop_request import StopRequest
from quadriga.train.tools.check import check
from quadriga.v1.trainer_pb2 import PHASE_PREPARING
from quadriga.wire.jobs.spec import parse_spec
from tests.support.training.small_tasks import (
    column,
    examples,
    job,
    mlp_errors,
    mlp_task,
    offset_task,
    plan_for,
    stateful_task,
    train,
    trainer_for,
    without_times,
)

ONES = {"x": np.ones(8)}


def numbered(count, seed):
    return examples(count, seed) | {"id": np.arange(count, dtype=np.int32) + 2**24 + 1}


def collecting_loss(params, x, y, id):
    errors = mlp_errors(params, x, y)
    others = {"id": id, "half": x.astype(jnp.bfloat16)}
    aux = {"scores": Collect(errors[:, 0]), "labels": Collect(y[:, 1] > 0), "more": Collect(others)}
    return errors.mean(), aux


def checked(task, **keys):
    return check(task, parse_spec({"task": "task.py:build"} | job(**keys)))


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(
            {"devices": 3, "strategy": "pmap", "microbatch_size": 2}, marks=pytest.mark.slow
        ),
        {"devices": 4, "parallelism": {"strategy": "fsdp", "tensor": 2}},
    ],
    ids=["pmap", "fsdp and tensor"],
)
def test_on_eval_gets_each_example_once_and_the_weights_that_were_evaluated(keys, tmp_path):
    held_out, other, seen = numbered(15, seed=1), numbered(3, seed=2), {}

    def on_eval(model, outputs, metrics):
        seen.update(model=model, outputs=outputs)
        auc = roc_auc_score(outputs["labels"], outputs["scores"])
        return metrics | {"auc": auc, "b": {"gap": metrics["b/loss"] - metrics["eval/loss"]}}

    data = {"train_data": numbered(16, seed=0), "eval_data": held_out, "eval_sets": {"b": other}}
    task = mlp_task(loss=collecting_loss, on_eval=on_eval, **data)
    result = train(task, ema=0.5, checkpoints=tmp_path, **keys)

    averaged, outputs = load_params(tmp_path, ema=True), seen["outputs"]
    jax.tree.map(np.testing.assert_array_equal, seen["model"], averaged)
    errors, others = (np.asarray(mlp_errors(averaged, d["x"], d["y"])) for d in (held_out, other))
    np.testing.assert_allclose(outputs["scores"], errors[:, 0], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(outputs["b"]["scores"], others[:, 0], rtol=1e-4, atol=1e-6)
    np.testing.assert_array_equal(outputs["labels"], held_out["y"][:, 1] > 0, strict=True)
    np.testing.assert_array_equal(outputs["more"]["id"], held_out["id"], strict=True)
    assert outputs["b/more/half"].dtype == jnp.bfloat16
    evaluation = {name: value for name, value in result.metrics.items() if "eval/" in name}
    assert evaluation == pytest.approx(
        {
            "eval/auc": roc_auc_score(held_out["y"][:, 1] > 0, errors[:, 0]),
            "eval/loss": errors.mean(),
            "eval/b/loss": others.mean(),
            "eval/b/gap": others.mean() - errors.mean(),
        },
        rel=1e-4,
    )


def test_collect_leaves_the_training_step_as_it_was():
    def program(loss):
        trainer = trainer_for(mlp_task(loss=loss, train_data=numbered(8, 0)), jax.devices()[:1])
        return trainer.lower_ahead().as_text()

    assert program(collecting_loss) == program(
        lambda params, x, y, id: mlp_errors(params, x, y).mean()
    )


@pytest.mark.slow
def test_an_on_eval_that_spoils_all_it_can_reach_changes_no_training():
    kept = []

    def noisy(indices):
        return {"x": np.random.rand(len(indices), 3), "y": np.random.rand(len(indices), 2)}

    def on_eval(model, step, rng):
        assert model.dropout.deterministic and model.norm.use_running_average
        kept.append((model.head.bias[...], np.array(model.head.bias[...])))
        model.train()
        model(jnp.ones((4, 3)))
        model.head.kernel[...].delete()
        np.random.seed(step)
        drawn = float(jax.random.uniform(rng))
        return {"samples": Image(np.eye(2)), "story": Text(f"{step} {drawn}"), "nothing": None}

    keys = {"steps": 6, "eval_every": 2, "devices": 2}
    quiet = train(stateful_task(train_data=noisy, eval_data=None), **keys)
    result = train(stateful_task(train_data=noisy, eval_data=None, on_eval=on_eval), **keys)
    assert without_times(result.history) == without_times(quiet.history)
    assert all(np.array_equal(*pair) for pair in kept)
    assert list(result.media["eval/samples"]) == [2, 4, 6]
    steps, draws = zip(*(t.text.split() for t in result.media["eval/story"].values()), strict=True)
    assert steps == ("2", "4", "6") and len(set(draws)) == 1


def test_a_model_too_large_for_one_device_reaches_on_eval_spread_over_several(monkeypatch):
    monkeypatch.setattr(local_copy, "ONE_DEVICE_SHARE", 0)
    trainer = trainer_for(mlp_task(), jax.devices()[:2], strategy="fsdp")
    copy = trainer.copy_of_eval_model()
    jax.tree.map(np.testing.assert_array_equal, copy, trainer.model())
    assert copy["head/kernel"].addressable_data(0).shape == (5, 1)


def test_a_typo_at_the_last_step_is_mended_without_training_again(tmp_path):
    calls = []

    def on_eval(step, metrics):
        calls.append(step)
        return {"note": Text(f"{metrics['los']}" if len(calls) == 1 else "mended")}

    task = offset_task(ONES, eval_data=ONES, on_eval=on_eval)
    with pytest.raises(TaskError, match=r"test_on_eval.py:\d+: metrics has no 'los'. Use eval"):
        train(task, checkpoints=tmp_path)
    assert load_params(tmp_path)["w"] == pytest.approx(0.6)
    for _ in range(2):
        result = train(task, checkpoints=tmp_path)
        assert column(result, "eval/loss") == pytest.approx({4: 0.6})
        assert (calls, result.media["eval/note"][4].text) == ([4, 4], "mended")


def test_without_checkpoints_training_goes_on_after_an_error(capsys):
    task = offset_task(ONES, eval_data=ONES, on_eval=lambda step: {"ratio": 1 / (step // 3)})
    result = train(task, eval_every=1)
    assert result.model["w"] == pytest.approx(0.6)
    assert list(column(result, "eval/loss")) == [1, 2, 3, 4]
    assert column(result, "eval/ratio") == {3: 1, 4: 1}
    (event,) = result.events
    assert "failed at step 1" in event and "1 / (step // 3)" in event
    assert event in capsys.readouterr().err


def test_an_interrupt_ends_an_endless_on_eval_which_the_next_call_completes(tmp_path):
    calls = []

    def on_eval(step):
        calls.append(step)
        if len(calls) == 1:
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()

    task = offset_task(ONES, on_eval=on_eval)
    assert "step-00000002" in train(task, eval_every=2, checkpoints=tmp_path).checkpoint
    for _ in range(2):
        assert list(column(train(task, eval_every=2, checkpoints=tmp_path), "loss")) == [1, 2, 3, 4]
    assert calls == [2, 2, 4]


def test_every_call_of_on_eval_has_the_time_limit_of_a_start():
    events, phases = [], []
    task = offset_task(ONES, on_eval=lambda: phases.append(events[-1].progress.phase))
    spec = parse_spec({"task": "task.py:build"} | job(eval_every=2))
    with contextlib.closing(StopRequest(signal.SIGTERM)) as stop:
        gang, reporter = Gang(jax.devices()[:1]), Reporter(events.append)
        run_attempt(task, spec, Attempt(1, None), gang, reporter, stop)
    assert phases == [PHASE_PREPARING] * 2


def test_check_runs_on_eval_once_on_a_little_of_sorted_data():
    read, calls = set(), []

    def held_out(indices):
        read.update(indices)
        return {"x": np.float32(indices >= 500)}

    def on_eval(outputs, model):
        calls.append((len(outputs["x"]), set(outputs["x"]), model["w"]))
        return {"auc": 1.0}

    def loss(params, x):
        return (params["w"] * x).mean(), {"x": Collect(x)}

    task = Task(lambda rng: {"w": 1.0}, loss, ONES, held_out, eval_size=1000, on_eval=on_eval)
    assert checked(task)["metrics"][-2:] == ["eval/loss", "eval/auc"]
    assert calls == [(1000, {0, 1}, 1)] and len(read) <= 32
    with pytest.raises(TaskError, match="'eval/acu', but evaluation gives eval/auc, eval/loss"):
        checked(task, eval_every=1, early_stopping={"metric": "eval/acu", "mode": "max"})


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (0.5, "a float. Return a dict"),
        ({"a": "text"}, r"a str as 'eval/a'. Wrap it in Text\(...\)"),
        ({"a": np.zeros((2, 2))}, r"float64\[2, 2\] as 'eval/a'"),
        ({"a": 1, "eval/a": 2}, "'eval/a', which this evaluation has already"),
        ({"a\n": 1}, "the name .* printable"),
        (dict.fromkeys(range(33), Text("")), "33 images and texts, and may return 32"),
    ],
)
def test_what_on_eval_may_not_return_is_refused_at_its_line(returned, message):
    with pytest.raises(TaskError, match=rf"test_on_eval.py:\d+: on_eval returns {message}"):
        checked(offset_task(ONES, on_eval=lambda: returned))


@pytest.mark.parametrize(
    ("collected", "message"),
    [
        (lambda x: x.mean(), r"holds the shape \(\) for 8 examples"),
        (lambda x: jnp.zeros(8), r"holds the shape \(8,\) for 16 examples"),
        (lambda x: jnp.outer(x, x), "grow with the number of examples"),
        (lambda x: "text", "holds a str"),
    ],
)
def test_collect_needs_one_row_per_example(collected, message):
    def loss(params, x):
        return (params["w"] * x).mean(), {"rows": Collect(collected(x))}

    plan, initial = plan_for(Task(lambda rng: {"w": 1.0}, loss, ONES, ONES))
    with pytest.raises(TaskError, match=rf"test_on_eval.py:\d+: .*Collect in 'rows' {message}"):
        check_evaluation(plan, initial.leaves)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_eval": lambda params: None}, "parameter 'params' that Quadriga cannot fill"),
        ({"eval_sets": [ONES]}, "eval_sets must be a dict"),
        ({"eval_sets": {"a/b": ONES}}, "the name 'a/b'"),
        ({"eval_sets": {"a": lambda indices: ONES}}, r"eval_sets\['a'\] is a function"),
        ({"eval_sets": {"a": ONES, "b": {"z": np.ones(2)}}}, r"eval_sets\['b'\]"),
    ],
)
def test_a_mistake_in_the_tasks_evaluation_is_named(options, message):
    with pytest.raises(TaskError, match=message):
        checked(offset_task(ONES, **options))


def test_the_first_weights_are_evaluated_once_and_reported_with_step_one(tmp_path):
    def on_eval(model, step):
        return {"note": Text(f"{step} {model['w']:.1f}")}

    task = offset_task(ONES, eval_data=ONES, on_eval=on_eval, eval_at_start=True)
    train(task, steps=3, checkpoints=tmp_path)
    result = train(task, steps=4, checkpoints=tmp_path)
    assert column(result, "eval/initial/loss") == {1: 1}
    assert column(result, "eval/loss") == pytest.approx({3: 0.7, 4: 0.6})
    assert column(result, "loss") == pytest.approx({1: 1, 2: 0.9, 3: 0.8, 4: 0.7})
    assert {s: shown.text for s, shown in result.media["eval/initial/note"].items()} == {1: "0 1.0"}
