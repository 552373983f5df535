"""Adapters in the dense layers, against plain models with the same arithmetic."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from quadriga.lm.model.config import LoraConfig
from quadriga.lm.model.lora import A, B, base_globs, is_adapter, without_adapters
from quadriga.lm.model.transformer import abstract_model, leaf_shapes
from quadriga.lm.task import loss
from quadriga.train import Task
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError
from tests.support.language_models import random_model, tiny_config
from tests.support.training.small_tasks import plan_for

TOKENS = np.random.default_rng(0).integers(0, 11, (8, 6), dtype=np.int32)


def test_adapters_add_their_scaled_product_and_can_be_switched_off():
    config = tiny_config("gpt2", layers=1, lora=LoraConfig(rank=2, alpha=3))
    model, plain = random_model(config), abstract_model(replace(config, lora=None))
    leaves = named_leaves(model, "")

    def plain_model(scale):
        values = {name: leaves[name] for name in named_leaves(plain, "")}
        for layer in (f"blocks/0/{layer}" for layer in config.dense_layers):
            product = leaves[layer + A] @ leaves[layer + B]
            values[f"{layer}/kernel"] = leaves[f"{layer}/kernel"] + scale * product
        return jax.tree.unflatten(jax.tree.structure(plain), values.values())

    on, off = jax.jit(lambda model: (model(TOKENS), without_adapters(model)(TOKENS)))(model)
    logits = jax.jit(lambda model: model(TOKENS))
    np.testing.assert_allclose(on, logits(plain_model(1.5)), atol=1e-4)
    np.testing.assert_allclose(off, logits(plain_model(0)), atol=1e-4)


def test_weights_that_are_held_in_bfloat16_still_compute_in_float32():
    narrow = jax.tree.map(lambda x: x.astype("bfloat16"), random_model(tiny_config("gpt2")))
    embed = jax.jit(lambda model: model.embed_tokens(TOKENS, slice(6)))
    np.testing.assert_array_equal(embed(narrow), embed(jax.tree.map(np.float32, narrow)))


def test_only_adapters_train_and_the_base_costs_no_gradient_products():
    config = tiny_config("llama", layers=8, scan=True, lora=LoraConfig(rank=2))
    rows = {"tokens": TOKENS, "targets": TOKENS, "mask": TOKENS > 0}
    task = Task(lambda _: random_model(config), loss, rows, freeze=base_globs(leaf_shapes(config)))
    model = plan_for(task)[0].model
    assert set(model.trained) == set(filter(is_adapter, leaf_shapes(config)))
    assert model.trace.flops == pytest.approx(config.flops_per_token * TOKENS.size, rel=0.01)


@pytest.mark.parametrize(
    ("architecture", "targets", "layers"),
    [
        ("llama", ("q_proj", "self_attn.v_proj"), ["attention/q", "attention/v"]),
        ("gpt2", ("c_proj",), ["attention/out", "mlp/down"]),
        ("gpt2", ("mlp.c_proj",), ["mlp/down"]),
    ],
)
def test_targets_are_the_ends_of_the_names_in_transformers(architecture, targets, layers):
    assert tiny_config(architecture, lora=LoraConfig(targets=targets)).adapted_layers == layers


@pytest.mark.parametrize("target", ["lm_head", "proj", "c_attn"])
def test_a_target_that_is_no_dense_layer_of_a_block_is_refused_by_name(target):
    with pytest.raises(InputError, match=f"args.lora.targets has '{target}'"):
        tiny_config("llama", lora=LoraConfig(targets=("q_proj", target)))
