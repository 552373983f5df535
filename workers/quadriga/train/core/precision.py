"""`precision: bfloat16` for any loss: its products are made in bfloat16, and all else stays."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from quadriga.train.core.jaxpr import rewritten

T = TypeVar("T")

# Part of the key of jit's caches, so that a jitted loss is traced anew for another precision.
_PRECISION = jax.make_user_context("float32")
_PRODUCTS = (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)


def compute_dtype() -> Any:
    """Inside a loss, the job's `precision`. A model may keep its activations in it."""
    return jnp.dtype(_PRECISION.value)


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    with _PRECISION(precision):
        yield


def in_precision(precision: str, function: Callable[[], T]) -> T:
    with computing_in(precision):
        return function() if precision == "float32" else rewritten(function, _narrow_product)


def _narrow_product(equation: Any) -> Callable[..., Any] | None:
    """A product that names its own `precision` is left alone."""
    if equation.primitive not in _PRODUCTS or equation.params["precision"] is not None:
        return None
    types = {var.aval.dtype.name for var in equation.invars}
    if "float32" not in types or not types <= {"float32", "bfloat16"}:
        return None
    if _is_outer_product(equation):
        return None

    def product(*factors: jax.Array) -> Any:
        # A bfloat16 result, so that the backward products get bfloat16 factors too.
        params = equation.params | {"preferred_element_type": jnp.dtype(jnp.bfloat16)}
        narrow = equation.primitive.bind(*(x.astype(jnp.bfloat16) for x in factors), **params)
        return narrow.astype(equation.outvars[0].aval.dtype)

    return product


def _is_outer_product(equation: Any) -> bool:
    """It gains nothing, and is how rotary angles are made, whose positions bfloat16 would round."""
    if equation.primitive is not jax.lax.dot_general_p:
        return False
    (summed, _), _ = equation.params["dimension_numbers"]
    return all(equation.invars[0].aval.shape[axis] == 1 for axis in summed)
