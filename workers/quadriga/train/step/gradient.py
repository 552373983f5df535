"""The gradient of one microbatch, and the mean gradient of a whole batch."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from quadriga.train.core.cpu_bfloat16 import keeping_bfloat16
from quadriga.train.core.embedding import without_slow_scatters
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.core.narrow_weights import widening_at_use
from quadriga.train.core.norms import is_inexact, squared_norm, squares_by_layer
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.model_plan import ModelPlan
from quadriga.train.planning.objective import Batch, LossResult
from quadriga.train.planning.state import widened
from quadriga.train.step.accumulate import Accumulator


@dataclass(frozen=True)
class MicrobatchGradient:
    model: ModelPlan
    seed: int | jax.Array
    microbatch_size: int
    measures_noise: bool
    deterministic: bool

    def __call__(
        self,
        leaves: Leaves,
        batch: Batch,
        step: jax.Array,
        index: jax.Array,
        gather: Callable[[Callable[[Leaves], LossResult], Leaves], LossResult] = operator.call,
    ) -> Accumulator:
        """Differentiates the weighted sum of the losses, divided by the microbatch size.

        That constant keeps half-precision gradients in range. The weights are divided out once,
        when all microbatches are in. `gather` calls a function of whole leaves on their shards.
        """
        model, size = self.model, self.microbatch_size
        key = microbatch_key(stream_key(self.seed, KeyStream.TRAIN_LOSS), step, index)
        objective = functools.partial(model.objective, batch=batch, key=key, step=step, train=True)

        def loss_of(params: Leaves, leaves: Leaves) -> tuple[jax.Array, LossResult]:
            result = gather(objective, leaves | params)
            return result.loss.total / size, result

        def differentiate(leaves: Leaves) -> tuple[LossResult, Leaves]:
            grads, result = jax.grad(loss_of, has_aux=True)(model.params(leaves), leaves)
            return result, widened(grads)

        run = functools.partial(widening_at_use, differentiate, leaves, model.layout.dtypes)
        result, grads = without_slow_scatters(
            lambda: keeping_bfloat16(run, model.objective.precision, leaves),
            [aval.shape for aval in model.trace.program.in_avals[: len(model.trained)]],
            deterministic=self.deterministic,
        )
        state = {name: new for name, new in result.changed.items() if name not in model.frozen}
        sums = {
            "loss": result.loss,
            "aux": {name: metric for name, metric in result.aux.items() if metric.additive},
            "state": {n: _change(leaves[n], x) for n, x in state.items() if is_inexact(leaves[n])},
        }
        if self.measures_noise:
            sums["noise"] = noise_terms(squared_norm(grads), result.loss.weight, size)
        maxima = {
            "aux": {name: metric for name, metric in result.aux.items() if not metric.additive},
            "state": {name: new for name, new in state.items() if not is_inexact(leaves[name])},
        }
        return Accumulator(grads, sums, maxima)


class MeanGradient(NamedTuple):
    """The gradient of the batch's mean loss is `total.grads` times `scale`.

    The product is left to the update, where it is fused with clipping and the optimizer.
    """

    total: Accumulator
    microbatches: int
    scale: jax.Array
    loss: jax.Array
    has_examples: jax.Array
    """False if every example was masked out."""
    layer_norms: jax.Array
    norm: jax.Array

    def mutable_state(self, leaves: Leaves) -> Leaves:
        """The state after the step: the microbatches' mean, or for integers their maximum."""
        means = {
            name: _origin(leaves[name]) + change / self.microbatches
            for name, change in self.total.sums["state"].items()
        }
        return means | dict(self.total.maxima["state"])


def mean_gradient(
    total: Accumulator, gradient_scale: int, microbatches: int, model: ModelPlan
) -> MeanGradient:
    loss, weight = total.sums["loss"].compute(), total.sums["loss"].weight
    # A plain loss such as `errors.sum() / max(positives, 1)` has a value without any weight.
    has_examples = (weight != 0) | (loss != 0)
    scale = jnp.where(has_examples, gradient_scale / (weight + (weight == 0)), 0)
    layer_norms = jnp.sqrt(squares_by_layer(total.grads, model.layers)) * jnp.abs(scale)
    norm = jnp.linalg.norm(layer_norms)
    return MeanGradient(total, microbatches, scale, loss, has_examples, layer_norms, norm)


def _change(old: jax.Array, new: jax.Array) -> jax.Array:
    # Averaging changes, not values, leaves a constant exactly as it was.
    return new - _origin(old)


def _origin(old: jax.Array) -> jax.Array:
    wide = old.astype(jnp.promote_types(old.dtype, jnp.float32))
    return jnp.where(jnp.isfinite(wide), wide, 0)


def noise_terms(squares: jax.Array, weight: jax.Array, microbatch_size: int) -> dict[str, Any]:
    """One gradient's share of the sums that `gradient_stats.update_noise` takes."""
    counts = weight > 0
    weighted_square = squares * (float(microbatch_size) ** 2 / weight)
    return {
        "weighted_squares": jnp.where(counts, weighted_square, 0),
        "microbatches": counts.astype(jnp.float32),
    }
