"""Gradient accumulation: what each microbatch contributes to a step, and how that adds up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Accumulator(NamedTuple):
    """The contribution of one or more microbatches, grouped by how it merges."""

    grads: dict[str, jax.Array]
    sums: dict[str, Any]
    """What adds up in float32: the loss, most metrics, changes of state and the noise terms."""
    maxima: dict[str, Any]
    """What merges by maximum: the metrics Max and Min, and integer state."""


GradientAt = Callable[[jax.Array], Accumulator]
"""Maps i to the contribution of this device's i-th microbatch."""


def accumulate(gradient_at: GradientAt, count: int | jax.Array) -> Accumulator:
    """Adds up this device's first `count` microbatches, one after another."""
    if isinstance(count, int) and count == 1:
        return gradient_at(jnp.int32(0))
    gradient_at = jax.jit(gradient_at)  # So that asking for its shape does not trace it twice.
    empty = empty_like(jax.eval_shape(gradient_at, jnp.int32(0)))

    def add(i: jax.Array, total: Accumulator) -> Accumulator:
        new = gradient_at(i)
        grads, sums = jax.tree.map(jnp.add, (total.grads, total.sums), (new.grads, new.sums))
        return Accumulator(grads, sums, jax.tree.map(jnp.maximum, total.maxima, new.maxima))

    return Accumulator(*jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), add, empty))


def empty_like(like: Accumulator) -> Accumulator:
    """The contribution of no microbatch."""
    grads, sums = jax.tree.map(jnp.zeros_like, (like.grads, like.sums))
    return Accumulator(grads, sums, jax.tree.map(_lowest, like.maxima))


def _lowest(like: Any) -> jax.Array:
    if like.dtype == bool:
        return jnp.zeros_like(like)
    is_integer = jnp.issubdtype(like.dtype, jnp.integer)
    return jnp.full_like(like, np.iinfo(like.dtype).min if is_integer else -jnp.inf)
