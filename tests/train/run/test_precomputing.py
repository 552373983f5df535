"""Data with a field that is computed once, with the weights that the job started from."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

from quadriga.train import Collect, Mixture, Precomputed, Task, TaskError
from quadriga.train.checkpoints.continuity import same_training
from quadriga.train.run import precomputing
from quadriga.train.run.fit_result import Recorder
from quadriga.train.step.evaluation import Evaluator
from quadriga.train.tools.check import run_eagerly
from quadriga.train.tools.explain import explain
from quadriga.v1 import trainer_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec
from quadriga.wire.storage import Folder
from tests.support.training.small_tasks import column, job, offset_task, plan_for, train


def data(count=40, scale=1):
    x = scale * np.arange(1, count + 1, dtype=np.float32)
    return Precomputed({"x": x, "first": np.zeros(count, np.float32)}, "first", str(scale))


def loss(params, x, first):
    """`began_at` is the first w, if each example has got its own value."""
    aux = {"began_at": first / x, "first": Collect(params["w"] * x)}
    return params["w"] * (x / x).mean(), aux


def task(w=3.0, **changes):
    weights = {"weights": lambda: {"w": np.float32(w)}}
    made = Task(lambda rng: {"w": jax.random.normal(rng)}, loss, data(), data(5), **weights)
    return dataclasses.replace(made, **changes)


def assert_began_at(result, w):
    found = [*column(result, "began_at").values(), *column(result, "eval/began_at").values()]
    assert len(found) > 1
    assert found == pytest.approx([w] * len(found))


@pytest.fixture
def calls(monkeypatch):
    """Gets an item for each round of training examples that is evaluated."""
    made, collect = [], Evaluator.collect
    monkeypatch.setattr(Evaluator, "collect", lambda *given: made.append(1) or collect(*given))
    return made


def test_each_example_is_computed_once_when_the_job_comes_to_need_it(tmp_path, calls):
    train(task(), steps=2, checkpoints=tmp_path)
    assert len(calls) == 2
    train(task(), steps=11, checkpoints=tmp_path)
    assert len(calls) == 5
    assert_began_at(train(task(w=9), steps=12, checkpoints=tmp_path), 3)
    assert len(calls) == 5


def test_other_weights_never_stand_in_for_the_first(tmp_path):
    train(task(), steps=1, checkpoints=tmp_path)
    with pytest.raises(InputError, match=r"'first' has yet to be .* now gives other weights"):
        train(task(w=9), steps=2, checkpoints=tmp_path)


@pytest.mark.slow
def test_a_pass_that_is_cut_short_goes_on_and_a_damaged_file_is_replaced(
    tmp_path, calls, monkeypatch
):
    monkeypatch.setattr(precomputing, "SAVE_EVERY_SECONDS", 0)
    with monkeypatch.context() as patch:
        collect = Evaluator.collect
        patch.setattr(Evaluator, "collect", lambda *a: 1 / 0 if len(calls) == 3 else collect(*a))
        with pytest.raises(ZeroDivisionError):
            train(task(), steps=5, checkpoints=tmp_path)
    train(task(), steps=5, checkpoints=tmp_path)
    assert len(calls) == 5
    for path in (tmp_path / "precomputed").iterdir():
        whole = path.read_bytes()
        path.write_bytes(whole.replace(np.float32(6).tobytes(), np.float32(7).tobytes()))
    assert_began_at(train(task(), steps=10, checkpoints=tmp_path), 3)


@pytest.mark.slow
def test_forks_keep_the_first_weights_through_other_seeds_and_data(tmp_path):
    tuned = train(offset_task({"x": np.ones(8)}), steps=2, checkpoints=tmp_path / "tuned")
    parent = tmp_path / "parent"
    train(task(), steps=5, checkpoints=parent, init_from=tuned.checkpoint)
    changed = task(train_data=data(scale=2), eval_data=data(3, scale=2))
    assert_began_at(train(changed, steps=7, fork_from=parent), 0.8)
    begun_here = train(task(), steps=4, fork_from=tmp_path / "tuned")
    assert_began_at(begun_here, 0.8)

    shutil.rmtree(tmp_path / "tuned")
    assert_began_at(train(task(), steps=7, fork_from=parent, batch_size=4), 0.8)
    with pytest.raises(InputError, match=r"has yet to be computed.*tuned"):
        train(changed, steps=7, fork_from=parent)

    drawn = train(task(weights=None), steps=1, checkpoints=tmp_path / "drawn", seed=1)
    fork = train(task(weights=None), steps=3, fork_from=tmp_path / "drawn", seed=2)
    assert_began_at(fork, drawn.metrics["began_at"])


@pytest.mark.slow
def test_the_first_weights_are_found_after_all_jobs_have_moved(tmp_path, monkeypatch):
    """As after a move of the coordinator's home, which also rewrites each `init_from`."""
    old, new = tmp_path / "old", tmp_path / "new"
    train(offset_task({"x": np.ones(8)}), steps=2, checkpoints=old / "tuned")
    train(task(), steps=1, checkpoints=old / "job", init_from=str(old / "tuned"))
    train(task(), steps=3, checkpoints=old / "fork", fork_from=old / "tuned")
    old.rename(new)
    monkeypatch.setattr(same_training, "check_settings", lambda *_: None)  # Only `fit` asks it.
    moved = train(task(), steps=3, checkpoints=new / "job", init_from=str(new / "tuned"))
    assert_began_at(moved, 0.8)
    assert_began_at(train(task(), steps=5, checkpoints=new / "fork"), 0.8)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["shard_map", "pmap", "fsdp"])
def test_devices_with_unequal_shares_give_each_example_its_own_value(strategy):
    assert_began_at(train(task(), devices=3, strategy=strategy, microbatch_size=2, steps=7), 3)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "is_lost"), [(2, False), (4, False), (4, True)])
def test_explain_replays_a_step_with_the_values(tmp_path, step, is_lost):
    def pulled(params, x, first):
        return (params["w"] * first / x).mean(), {"first": Collect(params["w"] * x)}

    keys = {"steps": 4, "checkpoint": {"every": 2, "keep": 2}}
    result = train(task(loss=pulled), checkpoints=tmp_path, **keys)
    if is_lost:
        shutil.rmtree(tmp_path / "precomputed")
    spec = parse_spec({"task": "task.py:build"} | job(**keys))
    report = explain(task(loss=pulled), spec, step, Folder.at(tmp_path), 8, jax.devices()[:1])
    assert report["loss"] == pytest.approx(column(result, "loss")[step])
    assert report["median_grad_norm"] == pytest.approx(3)


def test_an_eager_check_computes_the_field():
    spec = parse_spec({"task": "task.py:build", "steps": 1, "batch_size": 4})
    assert run_eagerly(task(), spec)["values"]["began_at"] == pytest.approx(3)


@pytest.mark.slow
def test_a_long_pass_keeps_showing_that_it_is_no_hang(monkeypatch):
    phases = []
    monkeypatch.setattr(precomputing, "_SIGN_OF_LIFE_SECONDS", 0)
    monkeypatch.setattr(Recorder, "on_phase", lambda _, phase: phases.append(phase), raising=False)
    monkeypatch.setattr(Recorder, "on_start", lambda *_: phases.append("start"))
    train(task(eval_data=None), steps=5)
    assert phases[: phases.index("start")] == [trainer_pb2.PHASE_PREPARING] * 5


def test_what_cannot_be_precomputed_is_refused():
    for refused, message in [
        (Mixture({"a": data()}, {"a": 1}), "combines Precomputed with a Mixture"),
        (Precomputed(lambda indices: {"x": indices}, "first", ""), "takes only arrays"),
        (dataclasses.replace(data(), field="frist"), "Give each example zeros under that name"),
    ]:
        with pytest.raises(TaskError, match=message):
            plan_for(task(train_data=refused))
    with pytest.raises(TaskError, match="aux needs a Collect of that name"):
        train(task(loss=lambda params, x, first: (params["w"] * x + first).mean()))
