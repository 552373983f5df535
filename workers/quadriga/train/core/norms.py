"""Norms of pytrees, always in float32: the squares of float16 values overflow from 256 on."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.tree_paths import group_by_layer, named_leaves


def tree_norm(tree: Any) -> jax.Array:
    """The Euclidean norm of all real and complex leaves taken as one vector."""
    return jnp.sqrt(squared_norm(tree))


def layer_norms(tree: Any) -> dict[str, jax.Array]:
    """The norm of each layer, under the names that the history uses."""
    leaves = {name: x for name, x in named_leaves(tree, "params").items() if is_inexact(x)}
    layers = group_by_layer(leaves)
    return dict(zip(layers, jnp.sqrt(squares_by_layer(leaves, layers)), strict=True))


def squared_norm(tree: Any) -> jax.Array:
    squares = [_sum_of_squares(leaf) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return sum(squares[1:], squares[0]) if squares else jnp.zeros(())


def squares_by_layer(leaves: Mapping[str, Any], layers: Mapping[str, list[str]]) -> jax.Array:
    """One squared norm per layer, as a vector."""
    return jnp.array([squared_norm([leaves[name] for name in names]) for names in layers.values()])


def is_inexact(leaf: Any) -> bool:
    """Whether the leaf holds numbers that can have a gradient."""
    has_inexact_dtype = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return has_inexact_dtype or isinstance(leaf, float | complex)


def is_complex(leaf: Any) -> bool:
    return is_inexact(leaf) and np.iscomplexobj(leaf)


def is_real(leaf: Any) -> bool:
    return is_inexact(leaf) and not np.iscomplexobj(leaf)


def _sum_of_squares(leaf: Any) -> jax.Array:
    if is_complex(leaf):
        return _sum_of_squares(leaf.real) + _sum_of_squares(leaf.imag)
    return jnp.sum(jnp.square(jnp.asarray(leaf, jnp.float32)))
