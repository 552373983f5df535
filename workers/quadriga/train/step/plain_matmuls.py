"""Rewrites a function so that every matmul sums over the last axis of its left side.

Weight gradients sum over another axis, and JAX 0.10 runs such matmuls on a CPU kernel that splits
its sums by the number of threads. XLA has at least one thread per device, so a deterministic job's
bits would depend on the number of devices. From JAX 0.12 on they do not.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from quadriga.train.core.jaxpr import rewritten

T = TypeVar("T")


def with_plain_matmuls(function: Callable[[], T]) -> Callable[[], T]:
    if jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 12):
        return function
    return lambda: rewritten(function, _plain_matmul, "its bits would depend on the devices")


def _plain_matmul(equation: Any) -> Callable[..., Any] | None:
    if equation.primitive is not jax.lax.dot_general_p:
        return None
    (summed, right_summed), (batch, right_batch) = equation.params["dimension_numbers"]
    axes = range(equation.invars[0].aval.ndim)
    order = [*batch, *(axis for axis in axes if axis not in (*batch, *summed)), *summed]
    moved_summed, moved_batch = tuple(map(order.index, summed)), tuple(range(len(batch)))
    numbers = ((moved_summed, right_summed), (moved_batch, right_batch))

    def plain(left: jax.Array, right: jax.Array) -> Any:
        params = equation.params | {"dimension_numbers": numbers}
        # The barriers keep XLA from folding a transposition before or after it back in.
        moved = jax.lax.optimization_barrier(left.transpose(order))
        return jax.lax.optimization_barrier(equation.primitive.bind(moved, right, **params))

    return plain
