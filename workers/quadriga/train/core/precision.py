"""Gives any loss mixed precision: matmuls and convolutions in bfloat16, and the rest as written."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from quadriga.train.core.jaxpr import rewritten, summed_size
from quadriga.train.core.primitives import PRODUCTS

T = TypeVar("T")

computing_in = jax.make_user_context("float32")
"""Sets `compute_dtype` inside a `with` block. jit traces a function anew when it changes."""


def compute_dtype() -> Any:
    """Inside a loss, the job's `precision`. A model may keep its activations in it."""
    return jnp.dtype(computing_in.value)


def in_precision(precision: str, function: Callable[[], T]) -> T:
    """Calls `function` with its matmuls and convolutions in the job's `precision`."""
    with computing_in(precision):
        if precision == "float32":
            return function()
        return rewritten(function, _in_bfloat16, "its products would stay in float32")


def _in_bfloat16(equation: Any) -> Callable[..., Any] | None:
    """A product that names its own `precision` is left alone."""
    if equation.primitive not in PRODUCTS or equation.params["precision"] is not None:
        return None
    types = {var.aval.dtype.name for var in equation.invars}
    # An outer product gains no speed, and bfloat16 would round the positions in rotary angles.
    is_outer = equation.primitive is jax.lax.dot_general_p and summed_size(equation) == 1
    if types - {"bfloat16"} != {"float32"} or is_outer:
        return None

    def product(*factors: jax.Array) -> Any:
        # A bfloat16 result, so that the backward products get bfloat16 factors too.
        params = equation.params | {"preferred_element_type": jnp.dtype(jnp.bfloat16)}
        narrow = equation.primitive.bind(*(x.astype(jnp.bfloat16) for x in factors), **params)
        return narrow.astype(equation.outvars[0].aval.dtype)

    return product
