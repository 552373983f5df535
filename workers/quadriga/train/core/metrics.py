"""Metrics that carry their weight and their merge rule.

Each is a pytree of float32 scalars, so it passes through `has_aux`, `jit`, `scan` and `pmap`.
One merge serves microbatches, devices and evaluation batches.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class Metric:
    """Partial results of one quantity. Subclasses say how parts become the value."""

    additive: ClassVar[bool] = True
    """Whether parts merge by addition. If not, they merge by maximum."""

    parts: tuple[Any, ...]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, lambda self: (self.parts, None), cls._from_parts)

    @classmethod
    def _from_parts(cls, _: None, parts: Iterable[Any]) -> Self:
        metric = object.__new__(cls)
        metric.parts = tuple(parts)
        return metric

    def merge(self, other: Self) -> Self:
        """The metric over the examples of both."""
        combine = jnp.add if self.additive else jnp.maximum
        return self._from_parts(None, map(combine, self.parts, other.parts))

    def across(self, axis_name: str) -> Self:
        """The metric over the examples of every device, inside `pmap` or `shard_map`."""
        collective: Any = jax.lax.psum if self.additive else jax.lax.pmax
        return self._from_parts(None, collective(self.parts, axis_name))

    def compute(self) -> Any:
        """The value."""
        return self.parts[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.parts}"


class Mean(Metric):
    """Σ weight·value / Σ weight, and 0 without any weight. No gradient flows into `weight`."""

    def __init__(self, values: ArrayLike, weight: ArrayLike | None = None) -> None:
        values, weight = _broadcast(values, weight)
        self.parts = (_weighted_sum(values, weight), weight.sum())

    @property
    def total(self) -> Any:
        return self.parts[0]

    @property
    def weight(self) -> Any:
        return self.parts[1]

    def compute(self) -> Any:
        return self.total / (self.weight + (self.weight == 0))


class Perplexity(Mean):
    """e to the weighted mean of negative log-likelihoods."""

    def compute(self) -> Any:
        mean = super().compute()
        return jnp.exp(mean) if isinstance(mean, jax.Array) else np.exp(mean)


class Sum(Metric):
    """Σ weight·value."""

    def __init__(self, values: ArrayLike, weight: ArrayLike | None = None) -> None:
        self.parts = (_weighted_sum(*_broadcast(values, weight)),)


class Max(Metric):
    """The largest value whose weight is not 0."""

    additive = False

    def __init__(self, values: ArrayLike, weight: ArrayLike | None = None) -> None:
        values, weight = _broadcast(values, weight)
        self.parts = (jnp.max(values, where=weight != 0, initial=-jnp.inf),)


class Min(Max):
    """The smallest value whose weight is not 0."""

    def __init__(self, values: ArrayLike, weight: ArrayLike | None = None) -> None:
        super().__init__(-jnp.asarray(values, jnp.float32), weight)

    def compute(self) -> Any:
        return -super().compute()


def _broadcast(values: ArrayLike, weight: ArrayLike | None) -> list[jax.Array]:
    if jnp.iscomplexobj(jnp.asarray(values)):
        raise ValueError("A metric's values are complex. Give it real ones, such as jnp.abs(x).")
    values = jnp.asarray(values, jnp.float32)
    weight = jax.lax.stop_gradient(jnp.asarray(1.0 if weight is None else weight, jnp.float32))
    # Broadcasting the values instead would turn shapes (n,) and (n, 1) into a silent n-by-n.
    trailing = zip(reversed(weight.shape), reversed(values.shape), strict=False)
    if values.ndim and (weight.ndim > values.ndim or any(w not in (1, v) for w, v in trailing)):
        raise ValueError(
            f"A weight of shape {weight.shape} does not fit values of shape {values.shape}. "
            "Give both the same shape; for one weight per example, use weight[:, None]."
        )
    return jnp.broadcast_arrays(values, weight)


def _weighted_sum(values: jax.Array, weight: jax.Array) -> jax.Array:
    # A masked NaN must not count, and 0 * NaN is NaN.
    return jnp.sum(jnp.where(weight != 0, values, 0) * weight)
