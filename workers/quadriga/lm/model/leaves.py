"""The leaves that a transformer of a given shape has, and whether stored weights are those."""

import dataclasses
from collections.abc import Collection

import jax
from flax import nnx

from quadriga.lm.model.config import Config
from quadriga.lm.model.transformer import Transformer
from quadriga.train.core.arrays import Weights
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError

_NAMED = 4
_RANDOM_STREAM = "dropout/rngs/"


def leaf_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    leaves = named_leaves(jax.eval_shape(lambda: Transformer(config, nnx.Rngs(0))), "")
    return {name: leaf.shape for name, leaf in leaves.items()}


def checked_weights(stored: Weights, config: Config, origin: str) -> Weights:
    """A checkpoint's weights, unless its task changed the model, as by adding an adapter."""
    shapes = leaf_shapes(dataclasses.replace(config, dropout=0.0))
    weights = {name: x for name, x in stored.items() if not name.startswith(_RANDOM_STREAM)}
    faults = {
        "has extra leaves": weights.keys() - shapes.keys(),
        "lacks the leaves": shapes.keys() - weights.keys(),
        "has another shape for": [
            n for n, x in weights.items() if shapes.get(n, x.shape) != x.shape
        ],
    }
    if found := [f"{fault} {listed(names)}" for fault, names in faults.items() if names]:
        raise InputError(
            f"{origin} is not the model that `task: lm` builds: it {', and '.join(found)}. Only "
            "its own task can run it. Read its weights with load_params."
        )
    return weights


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more
