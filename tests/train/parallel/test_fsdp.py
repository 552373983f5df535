"""Reads the compiled fsdp step of models that know nothing of sharding."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.train import Task
from quadriga.train.parallel.footprint import footprint_of
from quadriga.train.step.trainer import Trainer
from tests.support.training import reference
from tests.support.training.small_tasks import plan_for, train

FSDP = {"strategy": "fsdp"}
LAYERS = 24


def layer(x, w):
    return x + jnp.tanh(x @ w.T)


def listed(stack, x, layer=layer):
    for w in stack:
        x = layer(x, w)
    return x


def scanned(stack, x, layer=layer):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


MODELS = {
    "a list": (list, listed),
    "a list with remat": (list, lambda stack, x: listed(stack, x, jax.checkpoint(layer))),
    "a scan": (jnp.stack, scanned),
    "a scan with remat": (jnp.stack, lambda stack, x: scanned(stack, x, jax.checkpoint(layer))),
    "a stack in a loop": (jnp.stack, lambda s, x: listed([s[i] for i in range(len(s))], x)),
}


def deep_task(model, width, layers):
    join, apply = MODELS[model]

    def init(rng):
        keys = jax.random.split(rng, layers)
        return {"stack": join([jax.random.normal(k, (width, width)) / width for k in keys])}

    data = {"x": np.random.default_rng(0).normal(size=(16, width)).astype(np.float32)}
    return Task(init, lambda params, x: (apply(params["stack"], x) ** 2).mean(), data)


def compiled(task, **keys):
    return Trainer(*plan_for(task, devices=4, **keys), jax.devices()).lower_ahead().compile()


@pytest.mark.parametrize("model", MODELS)
def test_no_device_ever_holds_the_whole_model(model):
    step = compiled(deep_task(model, 256, LAYERS), parallelism=FSDP, diagnostics_every=0)
    whole_bytes = LAYERS * 256 * 256 * 4
    footprint = footprint_of(step)
    assert footprint.arguments < 0.26 * whole_bytes
    # A quarter of it is the gradient's shard.
    assert footprint.temporaries < 0.75 * whole_bytes


@pytest.mark.parametrize("model", ["a list with remat", "a scan", "a stack in a loop"])
def test_gathering_layer_by_layer_changes_no_result(model):
    task = deep_task(model, 7, 3)
    result = train(task, devices=4, parallelism=FSDP, steps=2)
    wanted = reference.train(
        task.init(jax.random.key(0)),
        lambda params, batch: task.loss(params, **batch),
        reference.shuffled_batches(task.train_data, 8),
        2,
    )
    reference.assert_params_match(result.model, wanted.params)


def test_weights_travel_in_bfloat16_and_their_gradients_in_float32():
    plan, initial = plan_for(
        deep_task("a scan", 8, 2), devices=4, parallelism=FSDP, precision="bfloat16"
    )
    program = Trainer(plan, initial, jax.devices()).lower_ahead().as_text()
    types = {
        name: set(re.findall(rf"stablehlo\.{name}\".*?-> tensor<[\dx]+(\w+)>", program, re.DOTALL))
        for name in ("all_gather", "reduce_scatter")
    }
    assert types == {"all_gather": {"bf16"}, "reduce_scatter": {"f32"}}


def test_a_weight_that_an_unrolled_rnn_reuses_is_gathered_once():
    task = deep_task("a list", 8, 1)
    rnn = Task(task.init, lambda p, x: listed(p["stack"] * 10, x).mean(), task.train_data)
    program = Trainer(*plan_for(rnn, devices=4, parallelism=FSDP), jax.devices()).lower_ahead()
    assert program.as_text().count("stablehlo.all_gather") == 1


@pytest.mark.parametrize("parallelism", [FSDP, {"tensor": 2}], ids=["fsdp", "tensor"])
def test_the_whole_state_is_donated(parallelism):
    keys = {"parallelism": parallelism, "optimizer": {"name": "adamw"}, "ema": 0.9}
    stats = compiled(deep_task("a list", 63, 2), **keys).memory_analysis()
    assert stats.alias_size_in_bytes > 0.95 * stats.output_size_in_bytes


def test_the_models_named_scopes_reach_a_profile():
    task = deep_task("a list", 8, 1)
    named = Task(task.init, jax.named_scope("attention")(task.loss), task.train_data)
    program = Trainer(*plan_for(named, devices=4, parallelism=FSDP), jax.devices()).lower_ahead()
    assert re.search(r"attention\S*/tanh", program.as_text(debug_info=True))


def test_muon_takes_a_stack_layer_by_layer_and_never_gathers_it():
    task, keys = deep_task("a scan", 8, 6), {"optimizer": {"name": "muon"}, "microbatch_size": 2}
    program = compiled(task, parallelism=FSDP, **keys).as_text()
    assert set(re.findall(r"= (\w+\[[\d,]*\])\S* all-gather\(", program)) == {"f32[8,8]"}
    sharded, plain = train(task, devices=4, parallelism=FSDP, **keys), train(task, **keys)
    reference.assert_params_match(sharded.model, plain.model)
