"""Matrix product, GELU and normalisation, with hand-written gradients that are faster.

A small model is limited by memory traffic, so they keep less for the backward pass than
automatic differentiation does. They give their input's type, and work in float32 within.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

_GELU_LINEAR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

Arrays = tuple[jax.Array, ...]


@jax.custom_vjp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies two matrices."""
    return x @ kernel


def _matmul_backward(saved: Arrays, grad: jax.Array) -> Arrays:
    x, kernel = saved
    # XLA's fast CPU kernel takes no transposed left side, so the narrower operand is copied.
    stored: Any = jax.lax.optimization_barrier if jax.default_backend() == "cpu" else jnp.asarray
    if x.shape[1] <= grad.shape[1]:
        return grad @ kernel.T, stored(x.T) @ grad
    return grad @ kernel.T, stored(stored(grad.T) @ x).T


matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)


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
