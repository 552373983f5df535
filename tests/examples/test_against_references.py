"""Each example beside a plain loop on one device. SGD throughout: Adam would hide a wrong scale."""

import dataclasses
import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from quadriga.train import fit, load_params
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from tests.support.training import reference
from tests.support.training.reference import assert_matches, leaves_by_name, shuffled_batches
from tests.support.training.stateful_reference import train_nnx

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS, BATCH = 4, 16
SGD = {"name": "sgd", "learning_rate": 0.1}

under_both_strategies = pytest.mark.parametrize("strategy", ["shard_map", "pmap"])


@functools.cache
def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name / "task.py")))


def on_four_devices(task, strategy="shard_map", **keys):
    defaults = {"steps": STEPS, "batch_size": BATCH, "resources": {"devices": 4}}
    if task.optimizer is None:
        defaults["optimizer"] = SGD
    return fit(task, quiet=True, parallelism={"strategy": strategy}, **defaults | keys)


def on_one_device(task, loss, **options):
    batch_at = shuffled_batches(task.train_data, BATCH)
    return reference.train(task.init(jax.random.key(0)), loss, batch_at, STEPS, **options)


@functools.cache
def cartpole_reference():
    """Plays each step's episodes with the policy that the step before left."""
    cartpole = example("cartpole")
    policy, history = cartpole.Policy(nnx.Rngs(jax.random.key(0))), []
    gradient = jax.jit(jax.value_and_grad(cartpole.loss_fn, has_aux=True))
    for step in range(1, STEPS + 1):
        keys = [microbatch_key(stream_key(0, KeyStream.TRAIN_DATA), step, i) for i in range(4)]
        parts = [cartpole.rollouts(policy, key, np.arange(BATCH // 4)) for key in keys]
        batch = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        (loss, log_probs), grads = gradient(policy, **batch)
        policy = jax.tree.map(lambda p, g: p - 50.0 * g, policy, grads)
        history.append(
            {"loss": loss, "aux": log_probs.mean()} | reference.norms(grads, "grad_norm")
        )
    return reference.Reference(policy, history, [])


@under_both_strategies
def test_policy_gradient_learns_from_the_current_policys_episodes(strategy):
    # A rate so high that an older policy would play other episodes.
    optimizer = SGD | {"learning_rate": 50.0}
    result = on_four_devices(example("cartpole").build(), strategy, optimizer=optimizer)
    assert_matches(result, cartpole_reference(), tolerance=1e-4)


def test_cartpole_has_the_classic_physics():
    pushed = example("cartpole").push(jnp.zeros(4), 1)
    # From rest: the pole turns at -600/41 rad/s² and the cart gains 400/41 m/s².
    np.testing.assert_allclose(pushed, [0, 0.02 * 400 / 41, 0, -0.02 * 600 / 41], rtol=1e-5)


@functools.cache
def stax_reference():
    stax = example("stax")
    return on_one_device(
        stax.build(),
        lambda params, batch: stax.loss(params, **batch)[0],
        optimizer=optax.sgd(0.05, momentum=0.9),
    )


@under_both_strategies
def test_stax_trains_with_its_own_optimizer_and_is_named_by_position(strategy, tmp_path):
    stax = example("stax")
    result = on_four_devices(stax.build(), strategy, checkpoints=tmp_path)

    assert_matches(result, stax_reference())
    assert result.model[1] == ()
    layers = [name for name in result.metrics if name.startswith("grad_norm/")]
    assert layers == ["grad_norm/0", "grad_norm/2", "grad_norm/4"]
    saved = load_params(result.checkpoint)
    assert list(leaves_by_name(saved)) == ["0/0", "0/1", "2/0", "2/1", "4/0", "4/1"]
    np.testing.assert_array_equal(saved["4"]["0"], result.model[4][0])


@functools.cache
def sequential_reference():
    sequential = example("sequential")
    task = sequential.build()
    graph, params, constant = nnx.split(task.init(jax.random.key(0)), nnx.Param, ...)
    matrices = jax.tree.map(lambda leaf: leaf.ndim == 2, params)
    return reference.train(
        params,
        lambda params, batch: sequential.loss(nnx.merge(graph, params, constant), **batch),
        shuffled_batches(task.train_data, BATCH),
        STEPS,
        optimizer=optax.chain(optax.add_decayed_weights(0.5, matrices), optax.sgd(0.1)),
    )


@under_both_strategies
def test_a_raw_array_in_a_sequential_is_not_trained_decayed_or_in_the_norm(strategy):
    task = example("sequential").build()
    result = on_four_devices(task, strategy, optimizer=SGD | {"weight_decay": 0.5})

    assert_matches(result, sequential_reference())
    (constant,) = task.init(jax.random.key(0)).layers[2].args
    np.testing.assert_array_equal(result.model.layers[2].args[0], constant)


def test_a_raw_array_in_a_sequential_comes_back_from_the_checkpoint(tmp_path):
    task = example("sequential").build()
    first = on_four_devices(task, steps=2, checkpoints=tmp_path)
    with_another_constant = dataclasses.replace(task, init=lambda _: task.init(jax.random.key(1)))

    resumed = on_four_devices(with_another_constant, checkpoints=tmp_path)

    np.testing.assert_array_equal(resumed.model.layers[2].args[0], first.model.layers[2].args[0])


@functools.cache
def perplexity_reference():
    perplexity = example("perplexity")
    return on_one_device(perplexity.build(), perplexity.loss_fn)


@under_both_strategies
@pytest.mark.parametrize("own_pmean", [False, True])
def test_perplexity_is_the_whole_batchs_with_or_without_an_own_pmean(own_pmean, strategy):
    perplexity, expected = example("perplexity"), perplexity_reference()
    task = perplexity.build(own_pmean)
    result = on_four_devices(task, strategy)

    assert_matches(result, expected)
    _, held_out = perplexity.loss_fn(expected.params, task.eval_data)
    np.testing.assert_allclose(result.metrics["eval/perplexity"], held_out["perplexity"], rtol=1e-5)


@functools.cache
def critic_reference():
    critic = example("critic")
    return on_one_device(
        critic.build(), lambda params, batch: critic.model_loss(batch["x"], batch["y"], params)
    )


@under_both_strategies
def test_a_linen_critic_gets_its_parameters_last(strategy):
    assert_matches(on_four_devices(example("critic").build(), strategy), critic_reference())


@functools.cache
def digits_reference():
    digits = example("digits")
    task = digits.build()
    return train_nnx(
        task.init(jax.random.key(0)),
        lambda model, batch: digits.loss(model, **batch)[0],
        shuffled_batches(task.train_data, BATCH),
        STEPS,
        microbatches=4,
    )


@under_both_strategies
def test_the_digits_classifier_trains_with_batch_norm_and_dropout(strategy):
    pytest.importorskip("sklearn")
    digits, expected = example("digits"), digits_reference()
    task = digits.build()
    result = on_four_devices(task, strategy)

    reference.assert_history_matches(result.history, expected.history, tolerance=1e-4)
    reference.assert_params_match(
        result.model, nnx.state(expected.params, (nnx.Param, nnx.BatchStat)), tolerance=1e-4
    )
    loss, aux = jax.jit(digits.loss)(expected.params, **task.eval_data)
    np.testing.assert_allclose(result.metrics["eval/loss"], loss, rtol=1e-4)
    np.testing.assert_allclose(result.metrics["eval/accuracy"], aux["accuracy"].mean(), rtol=1e-5)
