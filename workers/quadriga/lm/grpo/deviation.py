"""The mean and deviation of a step's rewards, from sums that microbatches can add up."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train import Mean, Metric

_ROUNDING = 1e-6
"""The share of a float32 sum of squares that may be rounding error."""


class RewardMean(Mean):
    """NaN without any reward, since 0 would pass for one."""

    def compute(self) -> Any:
        return _nan_if_none(self.weight, super().compute())


class Deviation(Metric):
    """The sample standard deviation of the [group, completion] values that are counted.

    Sums of squares alone would lose small differences between large values. So the scatter within
    each group is taken about its own mean, and that between groups counts only above rounding.
    """

    def __init__(self, values: jax.Array, is_counted: jax.Array) -> None:
        counts = is_counted.sum(axis=1, dtype=jnp.float32)
        first = jnp.take_along_axis(values, is_counted.argmax(axis=1, keepdims=True), axis=1)
        offsets = jnp.where(is_counted, values - first, 0)
        shifts = offsets.sum(axis=1) / jnp.maximum(counts, 1)
        within = jnp.sum((offsets - shifts[:, None]) ** 2, where=is_counted)
        means = first[:, 0] + shifts
        self.parts = (within, *(jnp.sum(counts * means**power) for power in range(3)))

    def compute(self) -> Any:
        within, count, total, squares = self.parts
        between = squares - total**2 / (count + (count == 0))
        scatter = within + abs(between) * (between > _ROUNDING * squares)
        return _nan_if_none(count, (scatter / (count - 1 + 2 * (count < 2))) ** 0.5)


def _nan_if_none(count: Any, value: Any) -> Any:
    return (jnp if isinstance(count, jax.Array) else np).where(count == 0, np.nan, value)
