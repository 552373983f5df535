"""What microbatches contribute to a step, and how contributions add up."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.metrics import Metric


class Accumulator(NamedTuple):
    grads: dict[str, jax.Array]
    """Sums in float32, like `sums`, but averaged across devices by `pmean`."""
    sums: dict[str, Any]
    peaks: dict[str, Any]
    """What merges by maximum, in any order: Max and Min, integer state, requests to stop."""

    @property
    def aux(self) -> dict[str, Metric]:
        return {**self.sums["aux"], **self.peaks["aux"]}


Contribution = Callable[[jax.Array], Accumulator]
"""Maps a round to the tally of this device's microbatch in it."""


def split_aux(aux: dict[str, Metric]) -> tuple[dict[str, Metric], dict[str, Metric]]:
    """The metrics that belong in `sums`, and those that belong in `peaks`."""
    sums = {name: metric for name, metric in aux.items() if metric.additive}
    return sums, {name: metric for name, metric in aux.items() if name not in sums}


def merge(a: Accumulator, b: Accumulator) -> Accumulator:
    grads, sums = jax.tree.map(jnp.add, (a.grads, a.sums), (b.grads, b.sums))
    return Accumulator(grads, sums, jax.tree.map(jnp.maximum, a.peaks, b.peaks))


def empty_like(tally: Accumulator) -> Accumulator:
    """The tally of no microbatch."""
    grads, sums = jax.tree.map(jnp.zeros_like, (tally.grads, tally.sums))
    return Accumulator(grads, sums, jax.tree.map(_lowest, tally.peaks))


def accumulate(contribution: Contribution, per_device: int | jax.Array) -> Accumulator:
    """Adds up this device's microbatches, one after another."""
    if isinstance(per_device, int) and per_device == 1:
        return contribution(jnp.int32(0))
    contribution = jax.jit(contribution)  # So that asking for its shape does not trace it twice.
    empty = empty_like(jax.eval_shape(contribution, jnp.int32(0)))
    total: Accumulator = jax.lax.fori_loop(
        jnp.int32(0), jnp.int32(per_device), lambda i, total: merge(total, contribution(i)), empty
    )
    return total


def merge_across(axis_name: str, local: Accumulator) -> Accumulator:
    """The tally of all devices, on each of them. Its `grads` are the mean device's."""
    return Accumulator(
        jax.lax.pmean(local.grads, axis_name),
        jax.lax.psum(local.sums, axis_name),
        jax.lax.pmax(local.peaks, axis_name),
    )


def _lowest(like: Any) -> jax.Array:
    if like.dtype == bool:
        return jnp.zeros_like(like)
    is_integer = jnp.issubdtype(like.dtype, jnp.integer)
    return jnp.full_like(like, np.iinfo(like.dtype).min if is_integer else -jnp.inf)
