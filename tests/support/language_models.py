"""Tiny transformers for tests."""

import jax
import numpy as np
from flax import nnx

from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.transformer import Transformer

ARCHITECTURES = ("gpt2", "llama", "modern")


def tiny_config(architecture, **changes):
    settings = {"vocabulary_size": 11, "layers": 2, "heads": 4, "width": 16, "context": 6}
    grouped = {} if architecture == "gpt2" else {"kv_heads": 2}
    settings |= grouped | {"mlp_width": 24} | changes
    return TransformerConfig(architecture=architecture, **settings)


def random_model(config):
    """Random throughout, since layers that start at zero would hide a fault behind them."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: Transformer(config, nnx.Rngs(0)))
    return jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.5, leaf.shape)), shapes)


def all_rows(rows):
    return rows.__getitems__(range(len(rows)))


def assert_trees_close(found, expected, tolerance=1e-5):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, rtol=tolerance, atol=tolerance)
