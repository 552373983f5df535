"""The names and shapes of a transformer's weights, and the check of stored ones against them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.transformer import Transformer
from quadriga.train.core.arrays import Weights
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError

_MAX_LISTED = 4
_DROPOUT_STATE = "dropout/rngs/"


def abstract_model(config: TransformerConfig) -> Any:
    """Builds the model with a ShapeDtypeStruct for each weight, and without dropout's state."""
    return jax.eval_shape(lambda: Transformer(replace(config, dropout=0.0), nnx.Rngs(0)))


def leaf_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in named_leaves(abstract_model(config), "").items()}


def checked_weights(stored: Weights, config: TransformerConfig, origin: str) -> Weights:
    """Refuses the weights of a task that changed the model, as by adding an adapter."""
    shapes = leaf_shapes(config)
    weights = {name: x for name, x in stored.items() if not name.startswith(_DROPOUT_STATE)}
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
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(sorted(names)[:_MAX_LISTED]) + more
