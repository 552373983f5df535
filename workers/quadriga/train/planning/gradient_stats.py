"""Running statistics that live on the devices and in checkpoints, so a resumed run repeats them."""

from typing import NamedTuple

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


def noise_sample(
    *,
    weighted_squares: jax.Array,
    microbatches: jax.Array,
    weight: jax.Array,
    squared_norm: jax.Array,
    batch_size: int,
) -> jax.Array:
    """Unbiased estimates of the two terms of the noise scale (McCandlish et al., 2018).

    Microbatch gradients g with weights w scatter about their mean G by Σ w|g|² - W|G|², whose
    expectation is (microbatches - 1) times the variance of a unit of weight. `weighted_squares`
    is Σ w|g|², and `microbatches` counts those with any weight.
    """
    variance_of_mean = (weighted_squares / weight - squared_norm) / (microbatches - 1)
    return jnp.stack([variance_of_mean * batch_size, squared_norm - variance_of_mean])


def smooth_noise(noise: ArrayLike, sample: jax.Array, usable: jax.Array) -> jax.Array:
    smoothed = NOISE_DECAY * noise + (1 - NOISE_DECAY) * sample
    return jnp.where(usable & jnp.isfinite(sample).all(), smoothed, noise)


def noise_scale(noise: ArrayLike) -> jax.Array:
    """Counted in examples. It is NaN while the true gradient cannot be told from zero."""
    variance, signal = jnp.asarray(noise)
    return jnp.where(signal > 0, jnp.maximum(variance, 0) / signal, jnp.nan)


def spikes(recent: ArrayLike, values: jax.Array) -> jax.Array:
    """Which of loss and gradient norm lie far above their recent range.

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
