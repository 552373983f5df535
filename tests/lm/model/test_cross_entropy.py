import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from quadriga.lm.model import cross_entropy as module
from quadriga.lm.model.cross_entropy import cross_entropy, token_log_probs
from quadriga.train import Mean, Task
from quadriga.train.analysis.flops import count_flops
from tests.support.language_models import assert_trees_close
from tests.support.training import reference
from tests.support.training.small_tasks import train


@pytest.fixture
def few_lengths(monkeypatch):
    """Even the smallest chunk is computed not at all, by half, or whole."""
    monkeypatch.setitem(module._WORTH_A_BRANCH, "cpu", 1)
    monkeypatch.setitem(module._MOST_LENGTHS, "cpu", 2)


def plain_total(x, kernel, targets, weights):
    return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, targets) @ weights


@pytest.mark.parametrize("chunks", [1, 4])
def test_any_number_of_chunks_gives_the_plain_loss_and_gradients(chunks):
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(10, 5))), np.float32(rng.normal(size=(5, 7)))
    targets, weights = rng.integers(0, 7, 10), np.float32(rng.integers(0, 3, 10))

    def ours(x, kernel):
        return cross_entropy(x, kernel, targets, weights, chunks) / 3

    def plain(x, kernel):
        return plain_total(x, kernel, targets, weights) / 3

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, kernel) for f in (ours, plain))
    assert_trees_close(found, expected)
    assert_trees_close(jax.jit(ours)(x, kernel), expected[0])


def test_the_logits_of_a_large_batch_never_all_exist():
    tokens, vocabulary = 8192, 50_257
    shapes = [((tokens, 64), "f4"), ((64, vocabulary), "f4"), ((tokens,), "i4"), ((tokens,), "f4")]
    lowered = jax.jit(jax.grad(cross_entropy, (0, 1))).lower(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tokens * vocabulary * 4 / 3


@pytest.mark.parametrize(("chunks", "tied"), [(1, True), (2, False)])
def test_skipping_any_number_of_slots_gives_the_plain_loss_and_gradients(few_lengths, chunks, tied):
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(11, 5))), np.float32(rng.normal(size=(5, 7)))
    sparse = functools.partial(cross_entropy, chunks=chunks, tied=tied, sparse=True)
    ours, plain = (
        jax.jit(jax.value_and_grad(lambda *given, f=f: f(*given) / 3, (0, 1)))
        for f in (sparse, plain_total)
    )
    alone = jax.jit(sparse)
    for learned in range(12):
        weights = np.float32(rng.normal(size=11) * (rng.permutation(11) < learned))
        given = x, kernel, rng.integers(0, 7, 11), weights
        expected = plain(*given)
        assert_trees_close(ours(*given), expected)
        assert_trees_close(alone(*given) / 3, expected[0])


def test_slots_without_a_loss_do_not_reach_the_output_layer(few_lengths):
    weights = np.float32([0, 1] * 4)
    x = np.where(weights[:, None], np.ones((8, 3), np.float32), np.nan)
    sparse = functools.partial(cross_entropy, sparse=True)
    grads = jax.jit(jax.grad(sparse, (0, 1)))(x, jnp.ones((3, 5)), jnp.zeros(8, int), weights)
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.parametrize(("trained", "products"), [((0, 1), 3), (0, 2)])
def test_a_frozen_kernel_gets_no_gradient_product(few_lengths, trained, products):
    gradient = jax.grad(functools.partial(cross_entropy, chunks=2, sparse=True), trained)
    given = np.ones((8, 3), "f4"), np.ones((3, 5), "f4"), np.zeros(8, int), np.ones(8)
    assert count_flops(jax.make_jaxpr(gradient)(*given)) == products * 2 * 8 * 3 * 5


@pytest.mark.parametrize(("trained", "tied", "products"), [((0, 1), True, 4), (0, False, 2)])
def test_log_probs_and_their_gradients_are_the_plain_ones(
    few_lengths, monkeypatch, trained, tied, products
):
    monkeypatch.setitem(module._LOGITS_AT_ONCE, "cpu", 42)  # Two chunks of six.
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(11, 5))), np.float32(rng.normal(size=(5, 7)))
    targets, scales = rng.integers(0, 7, 11), np.float32(rng.integers(-1, 3, 11))

    def plain(x, kernel, targets, mask):
        return -optax.softmax_cross_entropy_with_integer_labels(x @ kernel / 0.7, targets) * mask

    def differentiated(log_probs):
        def total(*given):
            values = log_probs(*given)
            return jnp.sin(values) @ scales, values

        return jax.jit(jax.grad(total, trained, has_aux=True))

    ours = differentiated(functools.partial(token_log_probs, temperature=0.7, tied=tied))
    wanted = differentiated(plain)
    for learned in range(12):
        given = x, kernel, targets, rng.permutation(11) < learned
        assert_trees_close(ours(*given), wanted(*given))
    assert count_flops(jax.make_jaxpr(ours)(*given)) // (2 * 12 * 5 * 7) == products


def answers_task(total):
    """Its rows learn none, few or all of their slots, so devices differ in their work."""
    rng = np.random.default_rng(0)
    tokens, targets = rng.integers(0, 12, (2, 16, 6), np.int32)
    mask = np.arange(6) >= rng.choice([0, 4, 6], (16, 1))

    def loss(params, tokens, targets, mask):
        table, count = params["table"], mask.sum()
        found = total(table[tokens.ravel()], table.T, targets.ravel(), jnp.float32(mask.ravel()))
        return Mean(found / jnp.maximum(count, 1), weight=count)

    table = np.float32(rng.normal(size=(12, 4)))
    return Task(
        lambda _: {"table": table}, loss, {"tokens": tokens, "targets": targets, "mask": mask}
    )


SPARSE = functools.partial(cross_entropy, tied=True, sparse=True)
BY_TOKEN = {"tensor": 2, "tensor_rules": {"table": 0}}


@pytest.mark.parametrize(
    "parallelism",
    [{"strategy": "pmap"}, {"strategy": "fsdp"}, BY_TOKEN, {"strategy": "fsdp"} | BY_TOKEN],
    ids=["pmap", "fsdp", "tensor", "fsdp and tensor"],
)
def test_devices_that_skip_different_slots_train_as_the_plain_loop(few_lengths, parallelism):
    task, plain = answers_task(SPARSE), answers_task(plain_total)
    result = train(task, devices=4, parallelism=parallelism, microbatch_size=1, steps=2)
    wanted = reference.train(
        task.init(None),
        lambda params, batch: plain.loss(params, **batch).compute(),
        reference.shuffled_batches(task.train_data, 8),
        2,
    )
    reference.assert_matches(result, wanted)


def test_skipping_gives_the_same_bits_on_any_number_of_devices(few_lengths):
    keys = {"deterministic": True, "microbatch_size": 2, "steps": 2}
    one, three = (train(answers_task(SPARSE), devices=count, **keys) for count in (1, 3))
    np.testing.assert_array_equal(one.model["table"], three.model["table"])
