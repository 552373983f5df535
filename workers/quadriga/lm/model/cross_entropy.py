"""Fuses the output layer with its loss, so that a large batch's logits are never all in memory."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.lm.model.kernels import Arrays, matmul

_LOGITS_AT_ONCE = {"cpu": 2**25, "gpu": 2**29, "tpu": 2**28}
"""Each chunk reads and writes the kernel's whole gradient, so accelerators want few chunks."""


def cross_entropy(
    x: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array, chunks: int = 0
) -> jax.Array:
    """Sums weight · nll for the logits `x @ kernel`. By default, their size sets `chunks`."""
    tokens, weights = len(x), jax.lax.stop_gradient(jnp.float32(weights))
    chunks = chunks or math.ceil(tokens * kernel.shape[1] / _LOGITS_AT_ONCE[jax.default_backend()])
    if chunks == 1:
        return _total(matmul(x, kernel), targets, weights)
    # A power of two divides the usual batch, and leaves chunks of a size that multiplies fast.
    chunks = min(2 ** math.ceil(math.log2(chunks)), tokens)

    def cut(array: jax.Array) -> jax.Array:
        padding = [(0, -tokens % chunks)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(chunks, -1, *array.shape[1:])

    return _chunked(cut(x), kernel, cut(targets), cut(weights))


@jax.custom_vjp
def _total(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    return _total_forward(logits, targets, weights)[0]


def _total_forward(
    logits: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, Arrays]:
    normalizer = jax.nn.logsumexp(jnp.float32(logits), axis=-1)
    nll = normalizer - jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    return jnp.where(weights != 0, nll * weights, 0).sum(), (logits, normalizer, targets, weights)


def _total_backward(saved: Arrays, grad: jax.Array) -> tuple[jax.Array, None, None]:
    logits, normalizer, targets, weights = saved
    error = jnp.exp(logits - normalizer[:, None]) - jax.nn.one_hot(targets, logits.shape[1])
    return (error * (grad * weights)[:, None]).astype(logits.dtype), None, None


_total.defvjp(_total_forward, _total_backward)


def _chunk_total(kernel: jax.Array, x: jax.Array, *labels: jax.Array) -> jax.Array:
    return _total(matmul(x, kernel), *labels)


@jax.custom_vjp
def _chunked(x: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    totals = jax.lax.map(lambda chunk: _chunk_total(kernel, *chunk), (x, targets, weights))
    return jnp.sum(totals)


def _chunked_forward(
    x: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, Arrays]:
    """The result is a scalar, so each chunk's gradients can be taken while its logits exist."""
    differentiate = functools.partial(jax.value_and_grad(_chunk_total, argnums=(0, 1)), kernel)

    def add_chunk(kernel_grad: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        total, (kernel_part, x_grad) = differentiate(*chunk)
        return kernel_grad + kernel_part, (total, x_grad)

    zeros = jnp.zeros(kernel.shape, jnp.float32)
    kernel_grad, (totals, x_grad) = jax.lax.scan(add_chunk, zeros, (x, targets, weights))
    return totals.sum(), (x_grad, kernel_grad.astype(kernel.dtype))


def _chunked_backward(saved: Arrays, grad: jax.Array) -> tuple[Any, ...]:
    return *((grad * part).astype(part.dtype) for part in saved), None, None


_chunked.defvjp(_chunked_forward, _chunked_backward)
