"""Running statistics that live on the devices and in checkpoints, so a resumed run repeats them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

NOISE_DECAY = 0.99
SPIKE_WINDOW = 20


class GradientStats(NamedTuple):
    noise: ArrayLike
    """Moving averages of the gradient's variance per example and its true squared norm."""
    recent: ArrayLike
    """The last finite losses and gradient norms, as two rows."""
    non_finite_in_a_row: ArrayLike
    skipped_steps: ArrayLike
    """How many of the steps so far changed nothing."""


def initial_gradient_stats() -> GradientStats:
    recent = np.full((2, SPIKE_WINDOW), np.nan, np.float32)
    return GradientStats(np.zeros(2, np.float32), recent, np.int32(0), np.int32(0))


def update_noise(
    noise: ArrayLike, sums: dict[str, Any], norm: jax.Array, batch_size: int, usable: jax.Array
) -> jax.Array:
    """Averages in unbiased estimates of the noise scale's two terms (McCandlish et al., 2018).

    Microbatch gradients g with weights w scatter about their mean G by Σ w|g|² - W|G|², whose
    expectation is (microbatches - 1) times the variance of a unit of weight. `weighted_squares`
    is Σ w|g|², and `microbatches` counts those with any weight.
    """
    squares, count = sums["noise"]["weighted_squares"], sums["noise"]["microbatches"]
    variance_of_mean = (squares / sums["loss"].weight - norm**2) / (count - 1)
    sample = jnp.stack([variance_of_mean * batch_size, norm**2 - variance_of_mean])
    smoothed = NOISE_DECAY * noise + (1 - NOISE_DECAY) * sample
    return jnp.where(usable & (count > 1) & jnp.isfinite(sample).all(), smoothed, noise)


def noise_scale(noise: ArrayLike) -> jax.Array:
    """The noise scale in examples, or NaN while the true gradient cannot be told from zero."""
    variance, signal = jnp.asarray(noise)
    return jnp.where(signal > 0, jnp.maximum(variance, 0) / signal, jnp.nan)


def spikes(recent: ArrayLike, values: jax.Array) -> jax.Array:
    """Tells whether the loss, and the gradient norm, lie far above their recent range.

    The range leaves out the two highest and lowest values. So one spike does not hide the
    next, and a level that lasts for three steps becomes the normal one.
    """
    # Finds the third from each end by counting, as a sort costs a tiny model a tenth of its step.
    recent = jnp.asarray(recent)
    at_or_below = (recent[:, None, :] <= recent[:, :, None]).sum(axis=2)
    low, high = (
        recent.min(axis=1, where=at_or_below >= rank, initial=jnp.inf)
        for rank in (3, SPIKE_WINDOW - 2)
    )
    is_full = ~jnp.isnan(recent[:, 0])
    return is_full & (values > high + jnp.maximum(4 * (high - low), jnp.abs(high) / 2))


def remember(recent: ArrayLike, values: jax.Array, usable: jax.Array) -> jax.Array:
    shifted = jnp.concatenate([jnp.asarray(recent)[:, 1:], values[:, None]], axis=1)
    return jnp.where(usable, shifted, recent)
