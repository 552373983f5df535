"""Matrix product, activations and normalisation, with hand-written gradients that are faster.

A small model is limited by memory traffic, so they keep less for the backward pass than
automatic differentiation does. They give their input's type, and work in float32 within.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from quadriga.train.core.row_major import row_major

_GELU_LINEAR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

Arrays = tuple[jax.Array, ...]


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies two matrices, in the type of `x`."""
    if x.dtype == jnp.bfloat16:  # On a CPU, the trainer chooses the forms of these products.
        return x @ kernel.astype(x.dtype)
    return _wide_matmul(x, kernel)


@jax.custom_vjp
def _wide_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel.astype(x.dtype)


def _matmul_forward(x: Any, kernel: Any) -> tuple[jax.Array, Any]:
    """An empty array's shape tells which factors need a gradient. XLA drops any that goes unread.

    JAX keeps one structure of residuals for all calls of a jitted block, frozen or not.
    """
    needs = jnp.zeros((0, int(x.perturbed), int(kernel.perturbed)))
    return x.value @ kernel.value.astype(x.value.dtype), (x.value, kernel.value, needs)


def _matmul_backward(saved: Any, grad: Any) -> tuple[jax.Array | None, jax.Array | None]:
    if isinstance(grad, SymbolicZero):
        return None, None
    x, kernel, needs = saved
    _, of_x, of_kernel = needs.shape
    x_grad = grad @ kernel.astype(grad.dtype).T if of_x else None
    return x_grad, _kernel_gradient(x, grad).astype(kernel.dtype) if of_kernel else None


def _kernel_gradient(x: jax.Array, grad: jax.Array) -> jax.Array:
    if jax.default_backend() != "cpu":
        return x.T @ grad
    # XLA's fast CPU kernel takes no transposed left side, so the narrower operand is copied.
    stored: Any = jax.lax.optimization_barrier
    if x.shape[1] <= grad.shape[1]:
        return jnp.asarray(stored(x.T) @ grad)
    # Left in columns, the gradient would have its norm taken by a kernel ten times slower.
    return row_major(stored(stored(grad.T) @ x).T)


_wide_matmul.defvjp(_matmul_forward, _matmul_backward, symbolic_zeros=True)


@jax.custom_vjp
def gelu(x: jax.Array) -> jax.Array:
    """Computes GELU by GPT-2's tanh approximation."""
    return jax.nn.gelu(jnp.float32(x)).astype(x.dtype)


def _gelu_backward(x: jax.Array, grad: jax.Array) -> Arrays:
    x = jnp.float32(x)
    gate = jax.nn.sigmoid(_GELU_LINEAR * x * (1 + _GELU_CUBIC * x * x))
    slope = _GELU_LINEAR * (1 + 3 * _GELU_CUBIC * x * x)
    return ((grad * gate * (1 + x * (1 - gate) * slope)).astype(grad.dtype),)


gelu.defvjp(lambda x: (gelu(x), x), _gelu_backward)


@jax.custom_vjp
def silu(x: jax.Array) -> jax.Array:
    return jax.nn.silu(jnp.float32(x)).astype(x.dtype)


def _silu_backward(x: jax.Array, grad: jax.Array) -> Arrays:
    x = jnp.float32(x)
    gate = jax.nn.sigmoid(x)
    return ((grad * gate * (1 + x * (1 - gate))).astype(grad.dtype),)


silu.defvjp(lambda x: (silu(x), x), _silu_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def normalize(x: jax.Array, centre: bool, epsilon: float = 1e-5) -> jax.Array:
    """Scales the last axis to a mean square of 1; with `centre`, about a mean of 0."""
    return _normalize_forward(x, centre, epsilon)[0]


def _normalize_forward(x: jax.Array, centre: bool, epsilon: float) -> tuple[jax.Array, Arrays]:
    wide = jnp.float32(x)
    mean = _mean(wide) if centre else jnp.zeros((), wide.dtype)
    factor = jax.lax.rsqrt(jnp.maximum(_mean(wide * wide) - mean * mean, 0) + epsilon)
    return ((wide - mean) * factor).astype(x.dtype), (x, mean, factor)


def _normalize_backward(centre: bool, _: float, saved: Arrays, grad: jax.Array) -> Arrays:
    x, mean, factor = saved
    normal, grad = (x - mean) * factor, jnp.float32(grad)
    centred = grad - _mean(grad) if centre else grad
    return (((centred - normal * _mean(grad * normal)) * factor).astype(x.dtype),)


normalize.defvjp(_normalize_forward, _normalize_backward)


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=-1, keepdims=True)
