"""Causal attention, by the fastest kernel that the device has for it.

Queries are [batch, head, position, feature]. Keys and values may have fewer heads, each of which
serves a run of query heads. `segments`, [batch, position], keeps attention within each document.
With a `window`, a query sees only that many keys, of which its own is the last.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.lm.model.fused_attention import Kernel, fused_kernel, repeat_heads, split_by_heads
from quadriga.lm.model.kernels import matmul
from quadriga.lm.model.tiled_attention import MASKED, tiled

_SHORT_CONTEXT = 128
_QUERY_BLOCK = 64
_MOST_QUERY_BLOCKS = 8
"""Each block adds to the compile time, and eight already skip 7/16 of the scores."""
_SCORES_AT_ONCE = {"cpu": 2**16, "gpu": 2**28, "tpu": 2**27}


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None = None
) -> jax.Array:
    length, head_size = q.shape[2:]
    kernel = choose_kernel(jax.local_devices()[0], q.dtype, length, head_size, segments is not None)
    if window and window < length:
        kernel = functools.partial(kernel, window=window)
    return split_by_heads(kernel, q, k, v, segments)


def choose_kernel(device: Any, dtype: Any, length: int, head_size: int, is_packed: bool) -> Kernel:
    # Tiles pay only where there are documents to skip. Their loops' bounds depend on the data,
    # which would make an accelerator wait for its host.
    long = tiled if is_packed and device.platform == "cpu" else blocked
    plain = whole if length <= _SHORT_CONTEXT else long
    return fused_kernel(device, dtype, length, head_size) or plain


def whole(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None = None
) -> jax.Array:
    """Computes all scores at once, which is fastest for a short context."""
    queries, keys, values, documents = _flatten_heads(q, k, v, segments)
    scores = queries @ keys.mT * q.shape[-1] ** -0.5
    mixed: jax.Array = _masked_softmax(scores, documents, window) @ values
    return mixed.reshape(q.shape).astype(q.dtype)


def blocked(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None = None
) -> jax.Array:
    """Takes a few heads at a time, and scores each block of queries only against keys it sees.

    The backward pass computes the scores again, so none are kept.
    """
    length, size = q.shape[2:]
    block = _QUERY_BLOCK * math.ceil(length / (_QUERY_BLOCK * _MOST_QUERY_BLOCKS))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_head(head: tuple[Any, ...]) -> jax.Array:
        queries, keys, values, documents = head
        mixed = []
        for start in range(0, length, block):
            seen = slice(max(start - window + 1, 0) if window else None, start + block)
            scores = matmul(queries[start : start + block] * size**-0.5, keys[seen].T)
            weights = _masked_softmax(
                scores, None if documents is None else documents[seen], window
            )
            mixed.append(matmul(weights, values[seen]))
        return jnp.concatenate(mixed)

    at_once = _SCORES_AT_ONCE[jax.default_backend()] // length**2
    heads = _flatten_heads(q, k, v, segments)
    mixed: jax.Array = jax.lax.map(one_head, heads, batch_size=at_once if at_once > 1 else None)
    return mixed.reshape(q.shape).astype(q.dtype)


def _flatten_heads(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> tuple[Any, ...]:
    """Merges the batch and head axes, repeating keys, values and segments for each query head."""
    heads = q.shape[1]
    parts = (jnp.float32(p).reshape(-1, *q.shape[2:]) for p in (q, *repeat_heads(heads, k, v)))
    return *parts, None if segments is None else segments.repeat(heads, axis=0)


def _masked_softmax(
    scores: jax.Array, documents: jax.Array | None, window: int | None
) -> jax.Array:
    """Takes the causal softmax of [..., query, key] scores. The queries are the last positions."""
    queries, keys = scores.shape[-2:]
    # A small mask is fastest as a constant of the program, and a large one would swell it.
    tri: Any = np.tri if keys <= _SHORT_CONTEXT else jnp.tri
    visible = tri(queries, keys, keys - queries, dtype=bool)
    if window:
        visible = visible & ~tri(queries, keys, keys - queries - window, dtype=bool)
    if documents is not None:
        visible = visible & _same_document(documents, queries)
    return jax.nn.softmax(jnp.where(visible, scores, MASKED))


def _same_document(documents: jax.Array, queries: int) -> jax.Array:
    return documents[..., -queries:, None] == documents[..., None, :]
