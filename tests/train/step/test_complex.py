"""A complex filter beside a real bias, against a loop that conjugates as Optax asks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

from quadriga.train import Task, load_params, tree_norm
from quadriga.train.core.errors import TaskError
from tests.support.training import reference
from tests.support.training.small_tasks import SGD, column, examples, train

DATA = {name: values for name, values in examples(32).items() if name != "mask"}
PARAMS = {
    "filter": np.complex64(np.random.default_rng(0).normal(size=(3, 2, 2)) @ [1, 1j]),
    "bias": np.float32([0.5, -0.5]),
}


def loss(params, x, y):
    return (jnp.abs(jnp.fft.fft(x) @ params["filter"] + params["bias"] - y) ** 2).mean()


TASK = Task(lambda rng: PARAMS, loss, DATA)


def own_loop(optimizer, clip_norm=1e9):
    """The parameters after each step, and the norms of the gradients."""
    optimizer = optax.chain(optax.clip_by_global_norm(clip_norm), optimizer)

    @jax.jit
    def step(params, state, batch):
        grads = jax.tree.map(jnp.conj, jax.grad(loss)(params, **batch))
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, optax.tree.norm(grads)

    params, state, steps = PARAMS, optimizer.init(PARAMS), []
    for number in range(1, 5):
        params, state, norm = step(params, state, reference.shuffled_batches(DATA, 8)(number))
        steps.append((params, float(norm)))
    return zip(*steps, strict=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


ADAMW = optax.adamw(0.1, weight_decay=0.1, mask={"filter": True, "bias": False})
MUON = optax.contrib.muon(
    0.1,
    adam_learning_rate=0.04,
    muon_weight_dimension_numbers={"filter": MuonDimensionNumbers(), "bias": None},
)


@pytest.mark.parametrize(
    ("keys", "optimizer", "layout"),
    [
        (SGD, optax.sgd(0.1), {"deterministic": True}),
        slow({"learning_rate": 0.1, "weight_decay": 0.1}, ADAMW, {"strategy": "pmap"}),
        slow({"name": "muon", "learning_rate": 0.1}, MUON, {"strategy": "fsdp"}),
        slow({}, optax.rmsprop(0.1), {"precision": "bfloat16"}),
    ],
    ids=["sgd", "adamw", "muon", "own"],
)
def test_it_trains_with_the_conjugate_gradient_and_through_a_checkpoint(
    keys, optimizer, layout, tmp_path
):
    task = TASK if keys else dataclasses.replace(TASK, optimizer=optimizer)
    keys = {"optimizer": keys | {"clip_norm": 5.0}, "ema": 0.5, "checkpoints": tmp_path}
    keys |= {"devices": 2, "microbatch_size": 2, **layout}
    first, result = (train(task, steps=steps, **keys) for steps in (2, 4))

    trajectory, norms = own_loop(optimizer, clip_norm=5.0)
    assert max(norms) > 5
    found = column(first, "grad_norm") | column(result, "grad_norm")
    assert list(found.values()) == pytest.approx(norms, rel=1e-4)
    reference.assert_params_match(load_params(tmp_path), trajectory[-1], 1e-4)
    average = jax.tree.map(lambda *steps: np.average(steps, 0, [1, 2, 4, 8]), *trajectory)
    reference.assert_params_match(load_params(tmp_path, ema=True), average, 1e-4)


@pytest.mark.slow
def test_every_measure_is_that_of_the_same_model_in_pairs_of_real_numbers():
    def in_pairs(params, x, y):
        return loss(params | {"filter": jax.lax.complex(*params["filter"])}, x, y)

    pairs = PARAMS | {"filter": np.stack([PARAMS["filter"].real, PARAMS["filter"].imag])}
    keys = {"microbatch_size": 2, "diagnostics_every": 1}
    found, expected = (train(t, **keys) for t in (TASK, Task(lambda rng: pairs, in_pairs, DATA)))
    for name in (
        "loss",
        "grad_norm/filter",
        "param_norm",
        "update_ratio/filter",
        "grad_noise_scale",
    ):
        assert column(expected, name)
        assert column(found, name) == pytest.approx(column(expected, name), rel=1e-3)


def test_the_norm_of_a_complex_number_is_its_magnitude():
    assert tree_norm({"a": np.complex64([3j, 4]), "b": 12j}) == 13


def test_an_update_that_would_lose_an_imaginary_part_is_refused():
    def rotate(params, step):
        return params | {"bias": params["bias"] * 1j}

    with pytest.raises(TaskError, match=r"turns model/bias from float32\[2\] into complex64"):
        train(dataclasses.replace(TASK, after_update=rotate))
