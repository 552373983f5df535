import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from quadriga.train import Max, Mean, Min, Perplexity, Sum, Task, load_params
from tests.support.training import reference
from tests.support.training.small_tasks import (
    STRATEGIES,
    column,
    examples,
    mlp_params,
    mlp_reference_loss,
    mlp_task,
    stateful_task,
    train,
)


@functools.cache
def plain_loop():
    batches = reference.shuffled_batches(examples(50), 16)
    return reference.train(mlp_params(), mlp_reference_loss, batches, 20)


@pytest.mark.parametrize("microbatch_size", [None, 2])
@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_twenty_sgd_steps_match_a_plain_loop(strategy, devices, microbatch_size):
    keys = {"strategy": strategy, "devices": devices, "microbatch_size": microbatch_size}
    reference.assert_matches(train(mlp_task(), steps=20, batch_size=16, **keys), plain_loop())


@pytest.mark.parametrize(("strategy", "microbatch_size"), [("shard_map", 2), ("pmap", 8)])
def test_spare_slots_on_three_devices_carry_no_weight(strategy, microbatch_size):
    keys = {"strategy": strategy, "devices": 3, "microbatch_size": microbatch_size}
    reference.assert_matches(train(mlp_task(), steps=20, batch_size=16, **keys), plain_loop())


def test_the_zeros_in_a_spare_slot_never_reach_the_loss():
    def loss(params, x):
        return (params["w"] * jnp.log(x)).mean(), {"lowest": Min(x), "highest": Max(-x)}

    task = Task(lambda rng: {"w": 1.0}, loss, {"x": np.full(8, np.e)})
    line = train(task, steps=1, devices=3, microbatch_size=2).history[0]
    found = [line[name] for name in ("loss", "grad_norm", "lowest", "highest")]
    assert found == pytest.approx([1, 1, np.e, -np.e])


@pytest.mark.parametrize("devices", [1, 2])
def test_loss_gradient_and_metrics_weigh_tokens_and_not_shards(devices):
    data = {"x": np.float32([[4, 9, 9], [0, 0, 0]]), "mask": np.float32([[1, 0, 0], [1, 1, 1]])}

    def loss(params, x, mask):
        values = params["w"] * x
        aux = {"tokens": Sum(mask), "top": Max(x, mask), "plain": (x * mask).sum() / mask.sum()}
        return Mean(values, weight=mask), {"more": aux}

    task = Task(lambda rng: {"w": 1.0}, loss, data)
    result = train(task, steps=1, batch_size=2, microbatch_size=1, devices=devices)
    expected = {"loss": 1, "grad_norm": 1, "more/tokens": 4, "more/top": 4, "more/plain": 1}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert result.model["w"] == pytest.approx(0.9)


def test_losses_of_one_and_three_give_a_perplexity_of_e_squared():
    def loss(params, x):
        nll = params["w"] * x
        return nll.mean(), {"typed": Perplexity(nll), "perplexity": jnp.exp(nll.mean())}

    task = Task(lambda rng: {"w": 1.0}, loss, {"x": np.float32([1, 3])})
    metrics = train(task, steps=1, batch_size=2, devices=2, strategy="pmap").metrics
    assert [metrics["typed"], metrics["perplexity"]] == pytest.approx([np.e**2] * 2)


def test_random_keys_differ_by_microbatch_step_and_seed_but_not_by_device():
    def loss(params, x, rng):
        draw = jax.random.uniform(rng)
        return (params["w"] * x).mean(), {"low": Min(draw), "high": Max(draw)}

    def draws(**keys):
        task = Task(lambda rng: {"w": 1.0}, loss, {"x": np.ones(8)})
        history = train(task, microbatch_size=4, **keys).history
        return [line[name] for line in history for name in ("low", "high")]

    on_two_devices = draws(devices=2)
    assert draws(devices=1) == on_two_devices
    assert len({*on_two_devices, *draws(seed=1)}) == 16


def test_dropout_and_batch_norm_agree_on_one_and_three_devices():
    one, three = (train(stateful_task(), microbatch_size=2, devices=n) for n in (1, 3))
    for name in ("loss", "grad_norm", "eval/loss"):
        assert column(three, name) == pytest.approx(column(one, name), rel=1e-5)
    reference.assert_params_match(three.model, one.model)


def test_running_statistics_are_averaged_saved_and_used_in_evaluation(tmp_path):
    data, held_out = examples(8), examples(16, seed=1)
    result = train(stateful_task(train_data=data), steps=2, devices=2, checkpoints=tmp_path)

    saved = load_params(tmp_path)
    norm, head = saved["norm"], saved["head"]
    np.testing.assert_allclose(norm["mean"], 0.75 * data["x"].mean(axis=0), atol=1e-6)
    x = (held_out["x"] - norm["mean"]) / np.sqrt(norm["var"] + 1e-5) * norm["scale"] + norm["bias"]
    expected = np.mean((x @ head["kernel"] + head["bias"] - held_out["y"]) ** 2)
    assert result.metrics["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_half_precision_gradients_are_summed_and_measured_without_overflow():
    task = Task(
        init=lambda rng: {"w": jnp.zeros(2, jnp.float16)},
        loss=lambda params, x: (x @ params["w"]).mean(),
        train_data={"x": np.tile(np.float16([300, 400]), (512, 1))},
    )
    result = train(task, steps=1, batch_size=512, microbatch_size=2)
    assert result.metrics["grad_norm"] == pytest.approx(500)
    assert result.model["w"].dtype == jnp.float16
    np.testing.assert_allclose(result.model["w"], [-30, -40])


shapes = st.lists(st.integers(1, 3), max_size=3).map(lambda shape: np.zeros(shape, np.float32))
trees = st.recursive(
    shapes,
    lambda parts: (
        st.tuples(parts, st.just(()), parts)
        | st.lists(parts, min_size=1, max_size=2)
        | st.dictionaries(st.sampled_from(["a", "b.c", "7", "é"]), parts, min_size=1, max_size=2)
    ),
    max_leaves=4,
)
random_jobs = given(
    tree=st.tuples(trees, trees),
    seed=st.integers(0, 2**32 - 1),
    size=st.integers(1, 40),
    kept_share=st.sampled_from([0.3, 0.7, 1.0]),
    microbatch_size=st.integers(1, 4),
    microbatches=st.integers(1, 7),
    devices=st.sampled_from([3, 4, 2, 1]),
    strategy=st.sampled_from(STRATEGIES),
)
seeded = settings(derandomize=True, deadline=None, database=None, phases=[Phase.generate])


def check_against_a_plain_loop(tree, seed, size, kept_share, microbatches, **keys):
    rng = np.random.default_rng(seed)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), tree)
    mask = rng.random((size, 3)) < kept_share
    data = {"x": np.float32(rng.normal(size=(size, 3))), "mask": np.float32(mask * rng.random(3))}

    def errors(params, x):
        leaves = jax.tree.leaves(params)
        return (sum(jnp.tanh(x * leaf.mean() + i) for i, leaf in enumerate(leaves)) - x) ** 2

    def plain_loss(params, batch):
        weight = batch["mask"].sum()
        return (errors(params, batch["x"]) * batch["mask"]).sum() / jnp.where(weight, weight, 1)

    batch_size = microbatches * keys["microbatch_size"]
    task = Task(lambda rng: params, lambda model, x, mask: Mean(errors(model, x), mask), data)
    batches = reference.shuffled_batches(data, batch_size, seed)
    reference.assert_matches(
        train(task, steps=5, batch_size=batch_size, seed=seed, **keys),
        reference.train(params, plain_loss, batches, 5),
    )


@settings(seeded, max_examples=6)
@random_jobs
def test_any_tree_mask_batch_and_devices_match_a_plain_loop(**choices):
    check_against_a_plain_loop(**choices)


@pytest.mark.slow
@settings(seeded, max_examples=50)
@random_jobs
def test_many_more_random_jobs_match_a_plain_loop(**choices):
    check_against_a_plain_loop(**choices)
