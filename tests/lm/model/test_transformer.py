import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from quadriga.lm import build
from quadriga.lm.model import transformer
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.rotary import rotate, rotations
from quadriga.lm.model.transformer import Transformer
from quadriga.lm.task import loss
from quadriga.train.core.precision import computing_in
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError
from tests.support.language_models import (
    ARCHITECTURES,
    all_rows,
    assert_trees_close,
    random_model,
    tiny_config,
)
from tests.support.training import reference
from tests.support.training.small_tasks import STRATEGIES, train

TINY = {"layers": 1, "heads": 2, "width": 8, "context": 6}
TOKENS, TARGETS = np.random.default_rng(0).integers(0, 10, (2, 3, 6))
BATCH = {"tokens": TOKENS, "targets": TARGETS, "mask": TARGETS > 1}


def total_loss(model, batch=BATCH):
    return loss(model, batch)[0].total


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_token_changes_only_what_follows_it_in_its_own_row(architecture):
    model = random_model(tiny_config(architecture, layers=1))
    logits = jax.jit(lambda model, tokens: model(tokens))
    other = TOKENS.copy()
    other[1, 3] += 1
    changed = np.any(logits(model, TOKENS) != logits(model, other), axis=-1)
    assert np.argwhere(changed).tolist() == [[1, 3], [1, 4], [1, 5]]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_packed_batch_gives_the_loss_of_its_documents_taken_one_by_one(architecture):
    model = random_model(tiny_config(architecture, layers=1))
    segments = np.array([[0, 0, 1, 1, 1, 1], [7, 7, 7, 7, 7, 7], [1, 2, 2, 2, 5, 5]])
    documents = [(row, own == id_) for row, own in enumerate(segments) for id_ in set(own)]
    # Each in a row of its own, with padding that has no weight after it.
    apart = {
        name: np.array([np.pad(field[row, own], (0, (~own).sum())) for row, own in documents])
        for name, field in BATCH.items()
    }
    packed = jax.jit(total_loss)(model, BATCH | {"segments": segments})
    np.testing.assert_allclose(packed, jax.jit(total_loss)(model, apart), rtol=1e-5)


def test_a_batch_with_nothing_to_predict_has_no_loss_and_no_weight():
    model = random_model(tiny_config("llama", layers=1))
    mean, _ = jax.jit(loss)(model, BATCH | {"mask": np.zeros((3, 6), bool)})
    assert (mean.total, mean.weight) == (0, 0)


def test_rotary_angles_stay_exact_in_bfloat16_far_into_the_context():
    config = tiny_config("llama", head_size=8)
    rotation = rotations(config, config.layer_kinds()[0], 4002)
    rotated = jax.jit(rotate)(jnp.ones((4002, 8), jnp.bfloat16), rotation)
    angles = np.outer([4000, 4001], 10_000 ** (-np.arange(4) / 4))
    expected = np.hstack([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)])
    assert rotated.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(rotated[4000:]), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_scan_and_remat_change_no_initial_value_no_dropout_and_no_gradient(architecture):
    def run(**changes):
        config = tiny_config(architecture, dropout=0.1, **changes)
        graph, params, streams = nnx.split(Transformer(config, nnx.Rngs(0)), nnx.Param, ...)

        def shifted_loss(params):  # Away from the zeros that some layers start at.
            shifted = jax.tree.map(lambda leaf: leaf + 0.1 * jnp.cos(99 * leaf), params)
            return total_loss(nnx.merge(graph, shifted, streams, copy=True))

        value, gradient = jax.jit(jax.value_and_grad(shifted_loss))(params)
        return value, named_leaves(params, ""), named_leaves(gradient, "")

    def stacked(leaves):
        firsts = [name for name in leaves if name.startswith("blocks/0/")]
        return {name: leaf for name, leaf in leaves.items() if not name.startswith("blocks")} | {
            name.replace("/0", ""): np.stack([leaves[name], leaves[name.replace("0", "1")]])
            for name in firsts
        }

    value, params, gradient = plain = run()
    assert_trees_close(run(remat=True), plain, 1e-4)
    assert_trees_close(
        run(scan=True, remat=True), (value, stacked(params), stacked(gradient)), 1e-4
    )


def test_recomputing_the_mlp_keeps_less_and_repeats_no_product(monkeypatch):
    model = random_model(tiny_config("llama", layers=1))

    def measure():
        def differentiate(model):
            backward = jax.vjp(total_loss, model)[1]
            kept.append(sum(leaf.size for leaf in jax.tree.leaves(backward)))
            return backward(1.0)

        kept = []
        traced = jax.jit(differentiate).trace(model)
        products = str(traced.jaxpr).count("dot_general")
        return kept[0], products, traced.lower().compile()(model)

    plain_kept, plain_products, plain_gradient = measure()
    monkeypatch.setattr(transformer, "_CPU_ACTIVATION_BYTES", (("mlp", 0),))
    kept, products, gradient = measure()
    assert kept <= plain_kept - 3 * TOKENS.size * model.config.mlp_width
    assert products == plain_products
    assert_trees_close(gradient, plain_gradient, 1e-4)


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_large_matrix_names_the_axis_that_tensor_splits(architecture, scan):
    model = random_model(tiny_config(architecture, scan=scan))
    for path, param in nnx.to_flat_state(nnx.state(model)):
        if path[-1] == "kernel" or path[0] == "embed":
            by_rows = path[-2] in ("out", "down", "embed")
            assert len(param.out_sharding) == param.ndim
            assert param.out_sharding[-2 if by_rows else -1] == "tensor"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bfloat16_stays_near_float32_and_gives_float32_gradients(architecture):
    model = random_model(tiny_config(architecture, layers=1, scan=True))
    exact, exact_gradient = jax.jit(jax.value_and_grad(total_loss))(model)
    with computing_in("bfloat16"):
        assert (
            jax.eval_shape(lambda model: model.hidden_states(TOKENS), model).dtype == jnp.bfloat16
        )
        value, gradient = jax.jit(jax.value_and_grad(total_loss))(model)
    assert value != exact
    np.testing.assert_allclose(value, exact, rtol=0.01)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(gradient)} == {"float32"}
    error = optax.tree.norm(optax.tree.sub(gradient, exact_gradient))
    assert error < 0.1 * optax.tree.norm(exact_gradient)


@pytest.mark.slow
def test_a_large_model_is_rematerialised_unless_told_otherwise():
    def temporary_bytes(remat):
        sizes = {"layers": 12, "heads": 12, "width": 768, "context": 1024, "remat": remat}
        config = TransformerConfig(vocabulary_size=50_257, architecture="gpt2", scan=True, **sizes)
        model = jax.eval_shape(lambda: Transformer(config, nnx.Rngs(0)))
        batch = {name: jax.ShapeDtypeStruct((8, 1024), BATCH[name].dtype) for name in BATCH}
        compiled = jax.jit(jax.grad(total_loss)).lower(model, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(remat=None) < temporary_bytes(remat=False) / 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"heads": 4, "kv_heads": 3}, "args.kv_heads is 3. Use a divisor of the 4 heads"),
        ({"architecture": "gpt2", "kv_heads": 2}, "gpt2 has no args.kv_heads"),
        ({"architecture": "gpt2", "rope_theta": 5e5}, "gpt2 has no args.rope_theta"),
        ({"architecture": "llama", "head_size": 7}, "args.head_size is 7. Use an even number"),
        ({"architecture": "lama"}, "Did you mean 'llama'"),
        ({"remat": "full"}, "args.remat must be true or false"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused_by_name(rhyme, args, message):
    with pytest.raises(InputError, match=message):
        build(rhyme, **args)


@functools.cache
def task_and_plain_loop(text, architecture):
    task = dataclasses.replace(build(text, architecture=architecture, **TINY), eval_data=None)

    def plain_loss(model, batch):
        logits = model(batch["tokens"])
        nll = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        mean = (nll * batch["mask"]).sum() / batch["mask"].sum()
        return mean, {"perplexity": jnp.exp(mean)}

    batches = reference.shuffled_batches(all_rows(task.train_data), 16)
    return task, reference.train(task.init(jax.random.key(0)), plain_loss, batches, 20)


QUICK = ("modern", "pmap", 2, 2)
# The architectures take turns, so that each meets every strategy, device count and microbatch size.
MATRIX = [
    pytest.param(*case, marks=() if case == QUICK else pytest.mark.slow)
    for case in [
        *(
            (("gpt2", "modern")[(i + j + k) % 2], strategy, devices, microbatch_size)
            for i, strategy in enumerate(STRATEGIES)
            for j, devices in enumerate((1, 2, 4))
            for k, microbatch_size in enumerate((None, 2))
        ),
        ("llama", "shard_map", 4, 2),
    ]
]


@pytest.mark.parametrize(("architecture", "strategy", "devices", "microbatch_size"), MATRIX)
def test_twenty_sgd_steps_match_a_plain_loop(
    rhyme, architecture, strategy, devices, microbatch_size
):
    task, expected = task_and_plain_loop(rhyme, architecture)
    keys = {"strategy": strategy, "devices": devices, "microbatch_size": microbatch_size}
    reference.assert_matches(train(task, steps=20, batch_size=16, **keys), expected)
