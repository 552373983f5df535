"""Causal attention, by the fastest kernel that the device has for it.

Queries are [batch, head, position, feature]. Keys and values may have fewer heads, each of which
serves a run of query heads. `segments`, [batch, position], keeps attention within each document.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from quadriga.lm.model.kernels import matmul
from quadriga.train.parallel.mesh import TENSOR_AXIS

MASKED = -1e30

_SHORT_CONTEXT = 128
_QUERY_BLOCK = 64
_MOST_QUERY_BLOCKS = 8
"""Each block adds to the compile time, and eight already skip 7/16 of the scores."""
_SCORES_AT_ONCE = {"cpu": 2**16, "gpu": 2**28, "tpu": 2**27}
_SPLASH_BLOCKS = (128, 512)

Kernel = Callable[[jax.Array, jax.Array, jax.Array, jax.Array | None], jax.Array]


def attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None) -> jax.Array:
    kernel = choose_kernel(jax.local_devices()[0], q.dtype, *q.shape[2:])
    return split_by_heads(kernel, q, k, v, segments)


def choose_kernel(device: Any, dtype: Any, length: int, head_size: int) -> Kernel:
    if device.platform == "tpu" and length % _SPLASH_BLOCKS[0] == 0:
        return splash
    if device.platform == "gpu" and "cuda" in device.client.platform_version:
        generation = int(device.compute_capability.split(".")[0])
        fits = head_size % 8 == 0 and head_size <= (256 if generation == 9 else 128)
        if fits and generation >= 8 and dtype == jnp.bfloat16 and length % 2 == 0:
            return cudnn
    return whole if length <= _SHORT_CONTEXT else blocked


def split_by_heads(
    kernel: Kernel, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """Gives each device along the tensor axis its own heads. XLA cannot split a fused kernel."""
    mesh = jax.sharding.get_abstract_mesh()
    if TENSOR_AXIS not in mesh.auto_axes:
        return kernel(q, k, v, segments)
    devices = mesh.shape[TENSOR_AXIS]
    divides = q.shape[1] % devices == 0
    if divides and k.shape[1] % devices:
        k, v = _repeat_heads(math.lcm(k.shape[1], devices), k, v)
    heads = PartitionSpec(None, TENSOR_AXIS if divides else None)
    specs = (heads, heads, heads, PartitionSpec())
    mapped = jax.shard_map(
        kernel, in_specs=specs, out_specs=heads, axis_names={TENSOR_AXIS}, check_vma=False
    )
    mixed: jax.Array = mapped(q, k, v, segments)
    return mixed


def whole(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None) -> jax.Array:
    """Computes all scores at once, which is fastest for a short context."""
    queries, keys, values, documents = _flatten_heads(q, k, v, segments)
    scores = queries @ keys.mT * q.shape[-1] ** -0.5
    mixed: jax.Array = _masked_softmax(scores, documents) @ values
    return mixed.reshape(q.shape).astype(q.dtype)


def blocked(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None) -> jax.Array:
    """Takes a few heads at a time, and scores each block of queries only against earlier keys.

    The backward pass computes the scores again, so none are kept.
    """
    length, size = q.shape[2:]
    block = _QUERY_BLOCK * math.ceil(length / (_QUERY_BLOCK * _MOST_QUERY_BLOCKS))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_head(head: tuple[Any, ...]) -> jax.Array:
        queries, keys, values, documents = head
        mixed = []
        for start in range(0, length, block):
            seen = slice(start + block)
            scores = matmul(queries[start : start + block] * size**-0.5, keys[seen].T)
            weights = _masked_softmax(scores, None if documents is None else documents[seen])
            mixed.append(matmul(weights, values[seen]))
        return jnp.concatenate(mixed)

    at_once = _SCORES_AT_ONCE[jax.default_backend()] // length**2
    heads = _flatten_heads(q, k, v, segments)
    mixed: jax.Array = jax.lax.map(one_head, heads, batch_size=at_once if at_once > 1 else None)
    return mixed.reshape(q.shape).astype(q.dtype)


def cudnn(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """Runs NVIDIA's flash attention, with a [position, position] mask for a row's documents."""
    mask = None if segments is None else _same_document(segments, q.shape[2])[:, None]
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    mixed = jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, implementation=implementation
    )
    return mixed.swapaxes(1, 2)


def splash(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, interpret: bool = False
) -> jax.Array:
    """Runs Pallas's flash attention for TPUs or, with `interpret`, on any device."""
    # Imported here since Pallas is slow to load.
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    heads, length, size = q.shape[1:]
    # The forward kernel and the two backward ones all take the same blocks.
    names = [f"block_{axis}{kernel}" for axis in ("q", "kv") for kernel in ("", "_dkv", "_dq")]
    blocks: dict[str, Any] = dict.fromkeys(names, math.gcd(length, _SPLASH_BLOCKS[1]))
    sizes = pallas.BlockSizes(**blocks)
    causal = pallas.MultiHeadMask([pallas.CausalMask((length, length))] * heads)
    kernel = pallas.make_splash_mha_single_device(causal, block_sizes=sizes, interpret=interpret)
    documents = None if segments is None else pallas.SegmentIds(segments, segments)
    mixed: Any = jax.vmap(kernel)(q * size**-0.5, k, v, documents)
    return jnp.asarray(mixed)


def _flatten_heads(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> tuple[Any, ...]:
    """Merges the batch and head axes, repeating keys, values and segments for each query head."""
    heads = q.shape[1]
    parts = (jnp.float32(p).reshape(-1, *q.shape[2:]) for p in (q, *_repeat_heads(heads, k, v)))
    return *parts, None if segments is None else segments.repeat(heads, axis=0)


def _repeat_heads(heads: int, *parts: jax.Array) -> list[jax.Array]:
    return [part.repeat(heads // part.shape[1], axis=1) for part in parts]


def _masked_softmax(scores: jax.Array, documents: jax.Array | None) -> jax.Array:
    """Takes the causal softmax of [..., query, key] scores. The queries are the last positions."""
    queries, keys = scores.shape[-2:]
    # A small mask is fastest as a constant of the program, and a large one would swell it.
    tri: Any = np.tri if keys <= _SHORT_CONTEXT else jnp.tri
    visible = tri(queries, keys, keys - queries, dtype=bool)
    if documents is not None:
        visible = visible & _same_document(documents, queries)
    return jax.nn.softmax(jnp.where(visible, scores, MASKED))


def _same_document(documents: jax.Array, queries: int) -> jax.Array:
    return documents[..., -queries:, None] == documents[..., None, :]
