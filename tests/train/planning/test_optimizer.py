import jax
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

from quadriga.train import Task
from quadriga.train.planning.hyperparameters import hyperparameters_of
from quadriga.train.planning.optimizer import rate_factor
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, OptimizerSpec
from tests.support.training import reference
from tests.support.training.small_tasks import (
    SGD,
    column,
    examples,
    mlp_params,
    mlp_reference_loss,
    mlp_task,
    plan_for,
    train,
)

KERNELS = {layer: {"kernel": True, "bias": False} for layer in ("hidden", "head")}
HIDDEN_MATRIX = {
    "hidden": {"kernel": MuonDimensionNumbers(), "bias": None},
    "head": {"kernel": None, "bias": None},
}


def after_warmup(peak, steps, schedule):
    return optax.join_schedules(
        [optax.linear_schedule(peak / steps, peak, steps - 1), schedule], [steps]
    )


def with_optax(optimizer, steps=12):
    batches = reference.shuffled_batches(examples(50), 8)
    return reference.train(mlp_params(), mlp_reference_loss, batches, steps, optimizer=optimizer)


RECIPES = {
    "momentum": (SGD | {"momentum": 0.8}, optax.sgd(0.1, momentum=0.8)),
    "adamw": (
        {"learning_rate": 0.02, "b1": 0.8, "b2": 0.95, "weight_decay": 0.3, "clip_norm": 1.0}
        | {"schedule": "cosine", "warmup_steps": 3},
        optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.adamw(
                after_warmup(0.02, 3, optax.cosine_decay_schedule(0.02, 9)),
                b1=0.8,
                b2=0.95,
                weight_decay=0.3,
                mask=KERNELS,
            ),
        ),
    ),
    "muon": (
        {"name": "muon", "learning_rate": 0.02, "schedule": "linear", "weight_decay": 0.1},
        optax.contrib.muon(
            optax.linear_schedule(0.02, 0, 12),
            weight_decay=0.1,
            adam_learning_rate=optax.linear_schedule(0.008, 0, 12),
            muon_weight_dimension_numbers=HIDDEN_MATRIX,
        ),
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_jobs_optimizer_matches_optax_used_directly(recipe):
    keys, optimizer = RECIPES[recipe]
    result = train(mlp_task(), steps=12, optimizer=keys, devices=2, microbatch_size=2)
    reference.assert_matches(result, with_optax(optimizer))


def test_clipping_limits_the_update_and_leaves_the_reported_norm_alone():
    result = train(mlp_task(), steps=12, optimizer=SGD | {"clip_norm": 1.5}, devices=2)
    expected = with_optax(optax.chain(optax.clip_by_global_norm(1.5), optax.sgd(0.1)))
    reference.assert_matches(result, expected)
    clipped = [line["grad_norm"] > 1.5 for line in expected.history]
    assert list(column(result, "clipped").values()) == clipped
    assert set(clipped) == {True, False}


def test_the_tasks_own_optimizer_sees_the_tree_that_its_mask_was_written_for():
    optimizer = optax.adamw(0.02, weight_decay=0.5, mask=KERNELS)
    result = train(mlp_task(optimizer=optimizer), steps=12)
    reference.assert_matches(result, with_optax(optimizer))
    assert "learning_rate" not in result.metrics


@pytest.mark.parametrize(
    ("keys", "schedule"),
    [
        ({}, optax.constant_schedule(1.0)),
        ({"warmup_steps": 4}, after_warmup(1.0, 4, optax.constant_schedule(1.0))),
        ({"schedule": "wsd"}, optax.linear_schedule(1.0, 0.0, 4, transition_begin=16)),
        (
            {"schedule": "wsd", "warmup_steps": 5, "decay_fraction": 0.5, "final_fraction": 0.1},
            after_warmup(1.0, 5, optax.linear_schedule(1.0, 0.1, 10, transition_begin=5)),
        ),
        ({"schedule": "cosine"}, optax.cosine_decay_schedule(1.0, 20)),
        ({"schedule": "linear", "final_fraction": 0.1}, optax.linear_schedule(1.0, 0.1, 20)),
        (
            {"schedule": "cosine", "warmup_steps": 5, "final_fraction": 0.2},
            after_warmup(1.0, 5, optax.cosine_decay_schedule(1.0, 15, alpha=0.2)),
        ),
    ],
)
def test_schedules_match_optax_also_past_their_end(keys, schedule):
    steps = np.arange(1, 31)
    job = JobSpec(task="lm", batch_size=1, optimizer=OptimizerSpec(schedule_steps=20, **keys))
    found = rate_factor(job.optimizer.schedule, hyperparameters_of(job), steps)
    np.testing.assert_allclose(found, schedule(steps - 1), atol=1e-6)


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_weight_decay_spares_the_scales_and_biases_of_stacked_layers(name):
    stacked = {"mix": np.ones((2, 3, 3)), "shift": np.ones((2, 3)), "weight": np.ones((2, 3))}

    def loss(params, x):
        def layer(x, own):
            return (x * own["weight"]) @ own["mix"] + own["shift"], None

        return 0 * jax.lax.scan(layer, x, params["blocks"])[0].mean()

    task = Task(lambda rng: {"blocks": stacked}, loss, {"x": np.zeros((8, 3))})
    optimizer = {"name": name, "learning_rate": 0.1, "weight_decay": 0.5}
    result = train(task, steps=1, optimizer=optimizer, diagnostics_every=0)
    expected = stacked | {"mix": 0.95 * stacked["mix"]}
    reference.assert_params_match(result.model["blocks"], expected)


def test_muon_moves_each_kernel_of_an_attention_layer_as_the_one_matrix_that_it_is():
    rng = np.random.default_rng(0)
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    data = {name: rng.normal(size=(8, 4, 8)).astype(np.float32) for name in "xy"}
    task = Task(lambda _: nnx.clone(layer), lambda model, x, y: ((model(x) - y) ** 2).mean(), data)
    muon = {"name": "muon", "learning_rate": 1.0}
    moved = train(task, steps=1, optimizer=muon, diagnostics_every=0).model
    for name in ("query", "key", "value", "out"):
        update = getattr(moved, name).kernel[...] - getattr(layer, name).kernel[...]
        assert 1.0 < np.linalg.norm(np.reshape(update, (8, 8)), ord=2) < 1.21


def test_a_frozen_layer_keeps_its_bits_under_adamw_and_adds_nothing_to_the_norm():
    optimizer = {"learning_rate": 0.1, "weight_decay": 0.5}
    result = train(mlp_task(), optimizer=optimizer, freeze=["hidden/*"], devices=2)
    np.testing.assert_equal(jax.device_get(result.model["hidden"]), mlp_params()["hidden"])
    assert not np.allclose(result.model["head"]["kernel"], mlp_params()["head"]["kernel"])
    assert column(result, "grad_norm") == pytest.approx(column(result, "grad_norm/head"))


def test_a_freeze_pattern_that_matches_nothing_is_refused_with_the_nearest_layer():
    with pytest.raises(InputError, match=r"'hiden'.*matches no parameter.*hidden"):
        plan_for(mlp_task(), freeze=["hiden"])
