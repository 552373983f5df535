"""Keeps the weights that a job started from, for the KL penalty."""

import jax
from flax import nnx

from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.lora import is_adapter
from quadriga.lm.model.transformer import Transformer, leaf_shapes
from quadriga.train.core.tree_paths import named_leaves


class Reference(nnx.Variable[jax.Array]):
    """A parameter's first value."""


class WithReference(Transformer):
    """Under LoRA it copies only the adapters, since the base never changes."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        found = named_leaves(self, "", is_leaf=lambda node: isinstance(node, nnx.Variable))
        self.reference = nnx.Dict(
            {
                _key(name): Reference(found[name][...], **found[name].get_metadata())
                for name in copies(config).values()
            }
        )

    def as_started(self) -> Transformer:
        leaves = named_leaves(self, "")
        leaves |= {name: leaves[copy] for copy, name in copies(self.config).items()}
        model: Transformer = jax.tree.unflatten(jax.tree.structure(self), leaves.values())
        model.dropout.deterministic = True
        return model


def copies(config: TransformerConfig) -> dict[str, str]:
    """The parameter that each leaf of the reference starts as."""
    trained = (name for name in leaf_shapes(config) if is_adapter(name) or not config.lora)
    return {f"reference/{_key(name)}": name for name in trained}


def _key(name: str) -> str:
    return name.replace("/", "-")
