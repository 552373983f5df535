"""All layers share one traced block, and still have leaves and norms of their own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.lm import build
from quadriga.lm.model.attention import attention
from quadriga.lm.model.config import LoraConfig
from quadriga.lm.model.rotary import rotate, rotations
from quadriga.lm.model.transformer import abstract_model, leaf_shapes
from quadriga.train.core.gang import Gang
from quadriga.train.core.tree_paths import named_leaves
from quadriga.train.step.trainer import Trainer
from tests.support.language_models import assert_trees_close, random_model, tiny_config
from tests.support.training.small_tasks import plan_for


def trainer_of(text, layers, **keys):
    task = build(text, architecture="llama", layers=layers, heads=2, width=8, context=6)
    # A task with weights has its init traced, and not compiled.
    task = dataclasses.replace(task, eval_data=None, weights=dict)
    return Trainer(*plan_for(task, **keys), jax.devices()[:1])


def products_in(trainer):
    return trainer.lower_ahead().as_text().count("stablehlo.dot_general")


@pytest.mark.parametrize("precision", [None, pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_the_lowered_step_has_as_many_products_for_any_depth(rhyme, precision):
    shallow, deep = (trainer_of(rhyme, layers, precision=precision) for layers in (1, 3))
    assert products_in(deep) == products_in(shallow) > 0
    by_leaf = {leaf: name for name, leaves in deep.plan.model.layers.items() for leaf in leaves}
    for i in range(3):
        assert by_leaf[f"blocks/{i}/mlp/up/kernel"].startswith(f"blocks/{i}")


@pytest.mark.parametrize("scan", [False, True])
def test_one_block_tells_the_shapes_of_the_whole_model(scan):
    config = tiny_config("gpt2", layers=3, scan=scan, lora=LoraConfig(rank=2, alpha=3))
    leaves = named_leaves(abstract_model(config), "")
    assert leaf_shapes(config) == {name: leaf.shape for name, leaf in leaves.items()}


@pytest.mark.slow
def test_narrow_frozen_layers_share_a_block_too(rhyme):
    def products(layers):
        trainer = trainer_of(rhyme, layers, freeze=["blocks/*"])
        shapes = trainer.placement.shapes.model
        trainer.start(
            Gang(jax.devices()[:1]), {n: np.ones(x.shape, jnp.bfloat16) for n, x in shapes.items()}
        )
        return products_in(trainer)

    assert products(3) == products(1)


@pytest.mark.slow
def test_the_shared_block_gives_the_gradients_of_blocks_that_are_called_one_by_one():
    model = random_model(tiny_config("llama", layers=3))
    tokens, weights = np.arange(6)[None], np.random.default_rng(0).normal(size=(6, 16))

    table = rotations(model.config, model.config.layer_kinds()[0], 6)

    def attend(q, k, v):
        return attention(rotate(q, table), rotate(k, table), v, None)

    def one_by_one(model):
        x = model.embed_tokens(tokens, slice(6))
        for block in model.blocks:
            x = block(x, 6, attend)
        return model.final_norm(x)

    def value_and_gradient(states):
        return jax.jit(jax.value_and_grad(lambda model: (states(model) * weights).sum()))(model)

    shared = value_and_gradient(lambda model: model.hidden_states(tokens))
    assert_trees_close(shared, value_and_gradient(one_by_one), 1e-4)
