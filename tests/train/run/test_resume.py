import dataclasses
import functools
import shutil
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

from quadriga.train import Task, TaskError, fit, load_params
from quadriga.train.checkpoints import journal
from quadriga.train.checkpoints.format import MANIFEST
from quadriga.train.checkpoints.loading import find_checkpoint
from quadriga.train.checkpoints.reading import Contents, read_whole
from quadriga.wire.errors import InputError
from tests.support.training import reference
from tests.support.training.small_tasks import (
    SGD,
    column,
    examples,
    mlp_params,
    mlp_reference_loss,
    mlp_task,
    offset_task,
    stateful_task,
    train,
    without_times,
)

JOB = {
    "steps": 12,
    "devices": 2,
    "microbatch_size": 2,
    "optimizer": {"learning_rate": 0.02, "schedule": "cosine"},
    "ema": 0.9,
    "eval_every": 4,
    "checkpoint": {"every": 3, "keep": 2},
}
LINEAR_DECAY = SGD | {"schedule": "linear"}
ONES = {"x": np.ones(8)}


def data_with_ctrl_c(at_step=None):
    # Taking the model keeps the read on the main thread and at its step.
    def data(step, indices, model):
        if step == at_step and not presses:
            presses.append(step)
            signal.raise_signal(signal.SIGINT)
        return examples(len(indices), seed=indices[0])

    presses = []
    return data


def interruptible(training=None, evaluation=None):
    data = {"train_data": data_with_ctrl_c(training), "eval_data": data_with_ctrl_c(evaluation)}
    return stateful_task(eval_size=16, **data)


def bits_in(folder):
    state = Contents(*find_checkpoint(folder)).state()
    return jax.tree.map(lambda array: read_whole(array).tobytes(), state)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(interruptible(), checkpoints=tmp_path_factory.mktemp("whole"), **JOB)


@pytest.mark.parametrize(
    ("stop", "saved_step"),
    [({"training": 5}, 5), ({"evaluation": 8}, 8), ({"evaluation": 12}, 12)],
    ids=["training", "an evaluation", "the last evaluation"],
)
def test_a_stop_changes_no_bit_and_no_line(uninterrupted, tmp_path, stop, saved_step):
    handler = signal.getsignal(signal.SIGINT)
    stopped = train(interruptible(**stop), checkpoints=tmp_path, **JOB)
    assert find_checkpoint(stopped.checkpoint)[1].step == saved_step
    assert saved_step not in column(stopped, "eval/loss")

    resumed = train(interruptible(), checkpoints=tmp_path, **JOB)
    assert without_times(resumed.history) == without_times(uninterrupted.history)
    assert bits_in(tmp_path) == bits_in(uninterrupted.checkpoint)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_finished_job_gives_its_result_again_without_training(uninterrupted):
    again = train(interruptible(), checkpoints=Path(uninterrupted.checkpoint).parent, **JOB)
    assert (again.history, again.checkpoint) == (uninterrupted.history, uninterrupted.checkpoint)
    reference.assert_params_match(again.model, uninterrupted.model, tolerance=0)


def test_an_error_in_an_evaluation_loses_no_step(uninterrupted, tmp_path):
    def held_out(step, indices, model):
        if step == 8:
            raise ValueError("a bad example")
        return examples(len(indices), seed=indices[0])

    with pytest.raises(ValueError, match="a bad example"):
        train(dataclasses.replace(interruptible(), eval_data=held_out), checkpoints=tmp_path, **JOB)
    assert find_checkpoint(tmp_path)[1].step == 8
    mended = train(interruptible(), checkpoints=tmp_path, **JOB)
    assert without_times(mended.history) == without_times(uninterrupted.history)


def test_an_evaluation_that_a_stop_cut_short_can_still_be_the_best(tmp_path):
    press_once = data_with_ctrl_c(at_step=2)

    def held_out(step, indices, model):
        press_once(step, indices, model)
        return {"x": np.full(len(indices), -1.0)}

    task = offset_task(ONES, eval_data=held_out, eval_size=16)
    keys = {"steps": 6, "eval_every": 2, "checkpoint": {"keep": 1, "best": "eval/loss"}}
    assert "eval/loss" not in train(task, checkpoints=tmp_path, **keys).metrics
    train(task, checkpoints=tmp_path, **keys)
    assert sorted(find_checkpoint(path)[1].step for path in tmp_path.glob("step-*")) == [2, 6]


def test_a_job_that_changes_its_devices_and_strategy_still_matches_a_plain_loop(tmp_path):
    for steps, devices, strategy in [(3, 4, "pmap"), (9, 1, "shard_map"), (14, 2, "pmap")]:
        keys = {"steps": steps, "devices": devices, "strategy": strategy}
        result = train(mlp_task(), checkpoints=tmp_path, **keys)
    batches = reference.shuffled_batches(examples(50), 8)
    reference.assert_matches(result, reference.train(mlp_params(), mlp_reference_loss, batches, 14))
    assert find_checkpoint(tmp_path)[1].microbatch_size == 2


def test_a_random_key_in_the_state_is_restored_on_another_device_count(tmp_path):
    def loss(model, x):
        key, _ = jax.random.split(model["key"])
        return (model["w"] * x).mean(), {}, {"key": key}

    task = Task(lambda rng: {"w": 1.0, "key": jax.random.key(5)}, loss, ONES)
    train(task, steps=2, devices=4, microbatch_size=2, checkpoints=tmp_path)
    result = train(task, steps=3, devices=3, microbatch_size=2, checkpoints=tmp_path)
    expected = jax.random.key(5)
    for _ in range(3):
        expected, _ = jax.random.split(expected)
    assert result.model["key"] == expected


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_steps")
    train(offset_task(ONES), optimizer=LINEAR_DECAY, checkpoint={"every": 2}, checkpoints=folder)
    return folder


@pytest.fixture
def saved(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "copy")


def test_a_damaged_checkpoint_is_reported_and_its_steps_run_again_at_the_same_rates(saved):
    (saved / "step-00000004-attempt-0001" / MANIFEST).write_text("{")
    result = train(offset_task(ONES), steps=6, optimizer=LINEAR_DECAY, checkpoints=saved)
    assert "step-00000004-attempt-0001 is damaged" in result.events[0]
    rates = list(column(result, "learning_rate").values())
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025, 0, 0])


def test_extending_a_job_does_not_lift_its_rate_and_says_so(saved):
    result = train(offset_task(ONES), steps=6, optimizer=LINEAR_DECAY, checkpoints=saved)
    assert result.model["w"] == pytest.approx(0.75)
    assert "has been 0 since step 4" in result.events[0]


def test_a_changed_model_is_refused_by_its_leaves_and_the_checkpoint_stays(saved):
    changed = {"w": np.float16(1), "extra": np.ones(2, np.float32)}
    task = dataclasses.replace(offset_task(ONES), init=lambda rng: changed)
    complaint = r"model/extra was absent .* model/w was float32\[\] and is now float16\[\]"
    with pytest.raises(TaskError, match=complaint):
        train(task, steps=6, optimizer=LINEAR_DECAY, checkpoints=saved)
    assert load_params(saved)["w"] == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"seed": 1}, "written with seed 0"),
        ({"batch_size": 4}, "written with batch_size 8"),
        ({"steps": 3}, "already past step 3"),
        ({"optimizer": {"name": "adamw"}}, 'optimizer.name "sgd", and this call has "adamw"'),
        ({"optimizer": LINEAR_DECAY | {"learning_rate": 0.2}}, "optimizer.learning_rate 0.1, "),
        ({"ema": 0.9}, "ema unset"),
        ({"init_from": "elsewhere"}, "init_from unset"),
    ],
)
def test_a_job_that_cannot_continue_the_checkpoint_is_refused(saved, change, complaint):
    with pytest.raises(InputError, match=complaint):
        train(offset_task(ONES), checkpoints=saved, **{"optimizer": LINEAR_DECAY} | change)


def test_training_goes_on_after_a_failed_save(tmp_path):
    (tmp_path / "index.txt").touch()
    (tmp_path / "step-00000002-attempt-0001").mkdir()
    result = train(offset_task(ONES), checkpoint={"every": 2}, checkpoints=tmp_path)
    assert result.events[0].startswith("The checkpoint of step 2 could not be written")
    assert load_params(result.checkpoint)["w"] == pytest.approx(0.6)


def test_an_array_that_init_keeps_in_a_cache_does_not_stop_a_resume(saved):
    one = functools.cache(lambda: jnp.ones(()))
    task = Task(lambda rng: {"w": one()}, lambda p, x: (p["w"] * x * one()).mean(), ONES)
    assert train(task, steps=5, optimizer=LINEAR_DECAY, checkpoints=saved).history[-1]["step"] == 5
    one.cache_clear()
    with pytest.raises(TaskError, match="kept in a cache or a global"):
        train(task, strategy="fsdp")


def test_narrow_parameters_resume_under_the_other_precision(tmp_path):
    task = dataclasses.replace(offset_task(ONES), init=lambda rng: {"w": jnp.bfloat16(1)})
    keys = {"optimizer": {"name": "sgd", "learning_rate": 0.125}, "checkpoints": tmp_path}
    for steps, precision in enumerate(["float32", "bfloat16", "float32"], start=1):
        result = train(task, steps=steps, precision=precision, **keys)
    assert result.model["w"] == 1 - 3 * 0.125


def test_fit_refuses_to_give_one_tasks_result_for_another(tmp_path):
    def run(rate, factor, steps, weights=(0.5, 0.5), power=2, first=1.0, after=None, **keys):
        def loss(model, x):
            weighted = (np.float32(weights) * model["w"]).sum()
            return factor * (weighted * x**power).mean()

        task = Task(
            lambda rng: {"w": first}, loss, ONES, optimizer=optax.sgd(rate), after_update=after
        )
        return train(task, steps=steps, checkpoints=tmp_path, **keys)

    run(0.125, 2.0, steps=1)
    assert "nothing is left to train" in run(0.125, 2.0, steps=1).events[0]
    with pytest.raises(InputError, match=r"another Task\(optimizer"):
        run(0.25, 2.0, steps=2, precision="bfloat16", microbatch_size=2)
    for change in ({"factor": 4.0}, {"weights": (0.25, 0.5)}, {"power": 4}):
        with pytest.raises(InputError, match="another loss"):
            run(0.125, steps=1, **{"factor": 2.0} | change)
    with pytest.raises(InputError, match="another init"):
        run(0.125, 2.0, steps=1, first=2.0)
    with pytest.raises(InputError, match="another after_update"):
        run(0.125, 2.0, steps=1, after=lambda model, step: {"w": model["w"] / 2})
    mended = run(0.125, 4.0, steps=2)
    assert mended.events[0] == "The loss has changed since step 1."
    assert mended.model["w"] == 1 - 0.25 - 0.5


def test_an_error_in_the_data_loses_no_step(tmp_path):
    def data(step, indices):
        if step == 3:
            raise ValueError("a bad example")
        return {"x": np.ones(len(indices))}

    with pytest.raises(ValueError, match="a bad example"):
        train(offset_task(data), checkpoints=tmp_path)
    assert find_checkpoint(tmp_path)[1].step == 2


def test_fit_counts_the_skipped_steps_of_all_its_calls(tmp_path, monkeypatch, capsys):
    def data(step, indices):
        return {"x": np.full(len(indices), np.nan if step % 2 else 1.0)}

    monkeypatch.setattr(journal, "KEPT_SEGMENTS", 1)
    keys = {"batch_size": 8, "checkpoint": {"every": 2}, "checkpoints": tmp_path}
    fit(offset_task(data), steps=6, **keys)
    assert fit(offset_task(data), steps=6, **keys).skipped_steps == 3
    assert capsys.readouterr().err.endswith("3 of 6 steps were skipped.\n")


def test_load_params_updates_an_nnx_model_with_lists_and_its_items_also_answer_to_text(tmp_path):
    def init(rng):
        rngs = nnx.Rngs(rng)
        first = nnx.SpectralNorm(nnx.Linear(1, 2, rngs=rngs), rngs=rngs)  # Its keys are tuples.
        body = nnx.Sequential(first, nnx.relu, nnx.Linear(2, 1, rngs=rngs))
        named = nnx.Dict({"0": nnx.Param(jnp.ones(()))})
        return nnx.Dict(body=body, named=named, listed=nnx.List([nnx.Param(jnp.ones(()))]))

    def loss(model, x):
        return jnp.mean(model.body(x[:, None]) + model.named["0"][...] + model.listed[0][...])

    result = train(Task(init, loss, ONES), checkpoints=tmp_path)
    fresh, params = init(jax.random.key(9)), jax.tree.map(jnp.asarray, load_params(tmp_path))
    nnx.update(fresh, params)
    np.testing.assert_equal(
        *(jax.device_get(nnx.to_pure_dict(nnx.state(m))) for m in (fresh, result.model))
    )
    assert params["body"]["layers"]["2"]["bias"] == result.model.body.layers[2].bias[...]
    assert "2" in params["body"]["layers"] and "1" not in params["body"]["layers"]
    copied = serialization.from_bytes(params, serialization.to_bytes(params))
    assert copied["listed"]["0"] == params["listed"][0]
    assert params["listed"].get("0") is params["listed"][0] and not params["listed"].get("1")


def test_a_checkpoint_path_may_go_up_a_folder(tmp_path, monkeypatch):
    (tmp_path / "work/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "work/deep")
    monkeypatch.chdir(tmp_path)
    result = train(mlp_task(), steps=2, checkpoints="link/../saved")
    assert any((tmp_path / "work/saved").glob("step-*"))
    monkeypatch.chdir(tmp_path / "work/deep")
    jax.tree.map(np.testing.assert_array_equal, load_params("../saved"), result.model)
