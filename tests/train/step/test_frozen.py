"""Frozen weights cost no gradient, no optimizer state and no wide copy."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from quadriga.train import Task, fit, load_model, load_params
from quadriga.train.core.errors import TaskError
from quadriga.train.core.gang import Gang
from quadriga.train.step.trainer import Trainer
from quadriga.wire.errors import InputError
from tests.support.training.small_tasks import job, plan_for, train

RNG = np.random.default_rng(0)
SHAPES = {"table": (11, 3), "low": (3, 5), "trained": (5, 6), "stack": (2, 6, 6), "high": (6, 7)}
STORED = {n: RNG.normal(0, 0.5, shape).astype(jnp.bfloat16) for n, shape in SHAPES.items()}
WIDE = {name: np.float32(array) for name, array in STORED.items()}
FROZEN = ["table", "low", "stack", "high"]
IDS = RNG.integers(0, 11, 8)


def loss(params, ids):
    assert {leaf.dtype.name for leaf in params.values()} == {"float32"}
    x = jnp.tanh(jnp.take(params["table"], ids, axis=0) @ params["low"]) @ params["trained"]
    x, _ = jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, params["stack"])
    return (jax.jit(lambda x, kernel: x @ kernel)(x, params["high"]) ** 2).mean()


def task_from(weights, **options):
    def init(rng):
        return {name: jnp.zeros(shape) for name, shape in SHAPES.items()}

    return Task(init, loss, {"ids": IDS}, weights=lambda: weights, **options)


def by_hand(*trained_at_each_step):
    params = dict(WIDE)
    for names in trained_at_each_step:
        grads = jax.jit(jax.grad(loss))(params, IDS)
        params |= {name: params[name] - 0.1 * np.asarray(grads[name]) for name in names}
    return params


def assert_is(model, expected):
    for name, array in expected.items():
        assert model[name].dtype == np.float32
        np.testing.assert_allclose(model[name], array, atol=1e-6)


def started(task, weights, **keys):
    trainer = Trainer(*plan_for(task, **keys), jax.devices()[:1])
    trainer.start(Gang(jax.devices()[:1]), weights)
    return trainer


def narrow_among(leaves):
    return {name for name, leaf in leaves.items() if leaf.dtype == jnp.bfloat16}


def test_a_frozen_weight_stays_narrow_and_has_no_moments_no_average_and_no_gradient():
    keys = {"freeze": FROZEN, "ema": 0.9, "optimizer": {"name": "adamw"}}
    trainer = started(task_from(STORED), STORED, **keys)
    state = trainer.state
    assert narrow_among(state.model) == set(FROZEN)
    assert {x.shape for x in jax.tree.leaves((state.optimizer, state.ema))} == {(), (5, 6)}
    program = trainer.lower_ahead().as_text()
    products = re.findall(r"dot_general.*-> tensor<(\d+)x(\d+)xf32>", program)
    # Four forward, two back as far as the trained layer, and that layer's gradient.
    assert sorted("x".join(sorted(shape)) for shape in products) == [
        "5x6",
        "5x8",
        *["6x8"] * 4,
        "7x8",
    ]
    assert "tensor<11x3xf32>" not in program
    assert "tensor<2x6x6xf32>" not in program


@pytest.mark.parametrize(
    "keys",
    [
        {"devices": 2, "microbatch_size": 2},
        {"devices": 4, "parallelism": {"strategy": "fsdp", "tensor": 2}},
        pytest.param({"devices": 2, "strategy": "pmap"}, marks=pytest.mark.slow),
        pytest.param(
            {"devices": 2, "microbatch_size": 2, "deterministic": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_narrow_frozen_weights_train_and_evaluate_as_wide_ones(keys):
    result = train(task_from(STORED, eval_data={"ids": IDS}), steps=2, freeze=FROZEN, **keys)
    expected = by_hand(["trained"], ["trained"])
    assert_is(result.model, expected)
    assert result.history[-1]["eval/loss"] == pytest.approx(float(loss(expected, IDS)), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [STORED, WIDE], ids=["narrow", "wide"])
def test_a_checkpoint_keeps_its_types_until_a_fork_trains_the_weight(weights, tmp_path):
    keys = {"freeze": FROZEN, "checkpoints": tmp_path / "parent"}
    train(task_from(weights), steps=1, **keys)
    train(task_from(STORED), steps=2, **keys)
    assert narrow_among(load_params(tmp_path / "parent")) == narrow_among(weights) - {"trained"}
    keys = job(steps=3, freeze=["table", "stack", "trained"], checkpoints=tmp_path / "fork")
    fork = fit(task_from(STORED), quiet=True, fork_from=tmp_path / "parent", **keys)
    assert_is(fork.model, by_hand(["trained"], ["trained"], ["low", "high"]))


def test_with_a_fingerprint_checkpoints_leave_the_frozen_weights_to_the_task(tmp_path):
    task = task_from(STORED, freeze=FROZEN, weights_fingerprint="one")
    train(task, steps=1, checkpoints=tmp_path)
    assert load_params(tmp_path, saved_only=True).keys() == {"trained"}
    with pytest.raises(InputError, match=r"leaves out the model's frozen weights.*load_model"):
        load_params(tmp_path)
    with pytest.raises(InputError, match="those `weights` and the weights_fingerprint 'one'"):
        train(task_from(STORED), init_from=str(tmp_path))
    other = task_from(STORED, freeze=FROZEN, weights_fingerprint="two")
    with pytest.raises(InputError, match="weights_fingerprint 'one', and this task has 'two'"):
        train(other, steps=2, checkpoints=tmp_path)
    calls = []
    task = replace(task, weights=lambda: calls.append(1) or STORED)
    assert_is(train(task, steps=2, checkpoints=tmp_path).model, by_hand(["trained"], ["trained"]))
    assert len(calls) == 1


@pytest.mark.slow
def test_a_fork_is_tried_before_its_replay_and_may_train_what_was_left_out(tmp_path):
    task = task_from(STORED, freeze=FROZEN, weights_fingerprint="one")
    parent, fork = tmp_path / "parent", tmp_path / "fork"
    train(task, steps=2, checkpoints=parent)
    unused = replace(task, init=lambda rng: pytest.fail("The replay has begun."))
    other = replace(task, weights_fingerprint="two")
    with pytest.raises(InputError, match="this task has 'two'"):
        train(other, steps=2, fork_from=parent, fork_step=1, parent_task=unused)

    keys = {"steps": 2, "fork_from": parent, "fork_step": 1, "parent_task": task}
    thawed = replace(task, freeze=["table", "stack"])
    expected = by_hand(["trained"], ["trained", "low", "high"])
    assert_is(train(thawed, checkpoints=fork, **keys).model, expected)
    assert_is(load_model(fork, task), expected)
    with pytest.raises(TaskError, match=r"holds high.*low"):
        train(task, init_from=str(fork))


@pytest.mark.slow
def test_the_fork_of_a_fork_that_saves_the_whole_model_needs_no_fingerprint(tmp_path):
    task = task_from(STORED, freeze=FROZEN, weights_fingerprint="one")
    thawed = replace(task, freeze=())
    train(task, steps=1, checkpoints=tmp_path / "first")
    train(thawed, steps=3, fork_from=tmp_path / "first", checkpoints=tmp_path / "second")
    plain = replace(thawed, weights_fingerprint=None)
    third = train(plain, steps=3, fork_from=tmp_path / "second", fork_step=2, parent_task=thawed)
    assert_is(third.model, by_hand(["trained"], SHAPES, SHAPES))


def test_a_job_may_train_all_that_was_left_out_and_then_saves_the_whole_model(tmp_path):
    task = task_from(STORED, freeze=FROZEN, weights_fingerprint="one")
    parent, whole = str(tmp_path / "parent"), str(tmp_path / "whole")
    train(task, steps=1, checkpoints=parent)
    thawed, expected = replace(task, freeze=()), by_hand(["trained"], SHAPES)
    train(thawed, steps=1, init_from=parent, checkpoints=whole)
    assert_is(load_params(whole), expected)
    assert_is(load_model(whole, thawed), expected)
    with pytest.raises(InputError, match=r"holds the whole model.*Remove weights_fingerprint"):
        train(task, init_from=whole)


def test_a_frozen_python_number_that_was_left_out_is_still_an_array(tmp_path):
    task = Task(
        lambda rng: nnx.Dict(n=nnx.Variable(1), w=nnx.Param(jnp.zeros(()))),
        lambda model, ids: (model.w[...] * model.n.get_value() + ids).mean(),
        {"ids": IDS},
        weights=lambda: {"n": np.int32(5)},
        freeze=["n"],
        weights_fingerprint="one",
    )
    train(task, steps=1, checkpoints=tmp_path)
    for model in (train(task, steps=2, checkpoints=tmp_path).model, load_model(tmp_path, task)):
        assert (model.n.get_value(), model.w[...]) == (5, pytest.approx(-1))


def test_a_resume_that_does_not_name_init_from_again_compiles_alike():
    task = replace(task_from(STORED), weights=None)
    for keys in ({"init_from": "/a/checkpoint"}, {}):
        assert plan_for(task, freeze=FROZEN, **keys)[0].model.trace.has_remat


def test_a_frozen_leaf_that_would_be_neither_saved_nor_given_is_refused():
    task = task_from({"low": STORED["low"]}, freeze=["low", "high"], weights_fingerprint="one")
    with pytest.raises(TaskError, match="leave out high"):
        train(task)


@pytest.mark.slow
def test_forks_init_from_and_early_stopping_find_the_weights_that_were_not_saved(tmp_path):
    task = task_from(STORED, freeze=FROZEN, weights_fingerprint="one", eval_data={"ids": IDS})
    parent, expected = tmp_path / "parent", by_hand(["trained"], ["trained"])
    best = {"eval_every": 1, "early_stopping": {"metric": "eval/loss", "patience": 3}}
    assert_is(train(task, steps=2, checkpoints=parent, **best).model, expected)
    assert_is(train(task, steps=2, fork_from=parent, fork_step=1, parent_task=task).model, expected)
    assert_is(train(task, steps=1, init_from=str(parent)).model, by_hand(*[["trained"]] * 3))


def test_a_job_that_resumes_without_freeze_widens_its_narrow_weights():
    trainer = Trainer(*plan_for(task_from(STORED)), jax.devices()[:1])
    saved = started(task_from(STORED), STORED, freeze=FROZEN).state.named_leaves()
    trainer.load(jax.device_get(saved), "the checkpoint")
    assert_is(trainer.state.model, WIDE)


def test_a_frozen_weight_that_after_update_may_write_to_is_kept_wide():
    task = task_from(STORED, after_update=lambda params, _: params | {"low": params["low"] + 1e-4})
    assert not narrow_among(started(task, STORED, freeze=FROZEN).state.model)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_the_step_holds_no_wide_copy_of_all_the_frozen_layers(wrap):
    layers = {f"layer{i}": np.zeros((256, 256), jnp.bfloat16) for i in range(12)}

    def init(rng):
        return {"first": jnp.ones(256)} | {name: jnp.zeros((256, 256)) for name in layers}

    def deep_loss(params, x):
        x *= params["first"]
        for name in layers:
            x = jnp.tanh(x @ params[name])
        return x.mean()

    rows = {"x": np.ones((8, 256), np.float32)}
    task = Task(init, lambda params, x: wrap(deep_loss)(params, x), rows, weights=lambda: layers)
    step = started(task, layers, freeze=["layer*"], microbatch_size=4).lower_ahead().compile()
    assert step.memory_analysis().temp_size_in_bytes < 3 * 256 * 256 * 4
