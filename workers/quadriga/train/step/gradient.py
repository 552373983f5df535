"""One microbatch's contribution to a step."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.core.norms import is_inexact, squared_norm
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.objective import Batch, LossResult
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.state import widened
from quadriga.train.step.accumulate import Accumulator, split_aux


def microbatch_gradient(
    plan: Plan,
    leaves: Leaves,
    batch: Batch,
    step: jax.Array,
    index: jax.Array,
    on_whole: Callable[[Callable[[Leaves], LossResult], Leaves], LossResult] = operator.call,
) -> Accumulator:
    """Its `grads` are those of the weighted sum of losses, over the microbatch size.

    The size is a constant that keeps half-precision gradients in range. The weights are
    divided out once, when all microbatches are in. `on_whole` gathers leaves that are shards.
    """
    key = microbatch_key(stream_key(plan.spec.seed, KeyStream.TRAIN_LOSS), step, index)

    def loss_of(params: Leaves) -> tuple[jax.Array, LossResult]:
        objective = functools.partial(plan.objective, batch=batch, key=key, step=step, train=True)
        result = on_whole(objective, leaves | params)
        return result.loss.total / plan.microbatching.microbatch_size, result

    (_, result), grads = jax.value_and_grad(loss_of, has_aux=True)(plan.params(leaves))
    grads = widened(grads)
    changed = {name: new for name, new in result.changed.items() if name not in plan.frozen}
    added_aux, peak_aux = split_aux(result.aux)
    sums = {
        "loss": result.loss,
        "aux": added_aux,
        "state": {
            n: _change(leaves[n], new) for n, new in changed.items() if is_inexact(leaves[n])
        },
    }
    if plan.measures_noise and not plan.is_fsdp:
        size = plan.microbatching.microbatch_size
        sums["noise"] = noise_terms(squared_norm(grads), result.loss.weight, size)
    whole_numbers = {n: new for n, new in changed.items() if not is_inexact(leaves[n])}
    return Accumulator(grads, sums, {"aux": peak_aux, "state": whole_numbers})


def merged_state(leaves: Leaves, total: Accumulator, microbatches: int) -> Leaves:
    """The mutable state after a step: the mean of the microbatches', or for integers the most."""
    means = {
        name: _origin(leaves[name]) + change / microbatches
        for name, change in total.sums["state"].items()
    }
    return means | dict(total.peaks["state"])


def _change(old: jax.Array, new: jax.Array) -> jax.Array:
    # Averaging changes, not values, leaves a constant exactly as it was.
    return new - _origin(old)


def _origin(old: jax.Array) -> jax.Array:
    wide = old.astype(jnp.promote_types(old.dtype, jnp.float32))
    return jnp.where(jnp.isfinite(wide), wide, 0)


def noise_terms(squares: jax.Array, weight: jax.Array, microbatch_size: int) -> dict[str, Any]:
    counts = weight > 0
    weighted_square = squares * (float(microbatch_size) ** 2 / weight)
    return {
        "weighted_squares": jnp.where(counts, weighted_square, 0),
        "microbatches": counts.astype(jnp.float32),
    }
