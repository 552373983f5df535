"""The key-value cache, and attention over it.

A cache holds each layer's keys and values as [batch, head, slot, feature], in a list or stacked as
the model's blocks are. The blocks only read it. What they add is written afterwards, in place.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.lm.model.tiled_attention import MASKED
from quadriga.lm.model.transformer import Transformer

Cache = Any

UNUSED = np.iinfo(np.int32).max
"""The position of a slot that holds nothing. It lies after every query, so none attends to it."""


def empty_cache(model: Transformer, batch: int, slots: int, dtype: Any) -> Cache:
    config = model.config
    stack = (config.layers,) if config.scan else ()
    zeros = jnp.zeros((*stack, batch, config.kv_heads, slots, config.head_size), dtype)
    return (zeros, zeros) if config.scan else [(zeros, zeros)] * config.layers


def written(cache: Cache, entries: Cache, slot: Any) -> Cache:
    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, slot, old.ndim - 2)

    return jax.tree.map(write, cache, entries)


def forward(
    model: Transformer,
    tokens: jax.Array,
    positions: jax.Array,
    length: int,
    earlier: Sequence[tuple[Cache, jax.Array]],
) -> tuple[jax.Array, Cache]:
    """Gives the hidden states of [row, position] tokens, and their keys and values.

    They attend to each other and to the `earlier` caches, which come with the [batch, slot]
    positions of their slots. A cache with fewer rows serves a run of rows with each.
    """
    caches, places = zip(*earlier, strict=True)
    dtype = jax.tree.leaves(caches)[0].dtype

    def attend(own: Any, q: jax.Array, k: jax.Array, v: jax.Array, window: int | None) -> Any:
        entries = k.astype(dtype), v.astype(dtype)
        mixed = _attention(
            q.astype(dtype), positions, [*own, entries], [*places, positions], window
        )
        return mixed.astype(q.dtype), entries

    by_layer = caches if model.config.scan else list(zip(*caches, strict=True))
    # Padding, and rows that have ended, may run past the model's last position.
    return model.decode(tokens, jnp.minimum(positions, length - 1), length, attend, by_layer)


def _attention(
    q: jax.Array,
    positions: jax.Array,
    parts: Sequence[tuple[jax.Array, jax.Array]],
    places: Sequence[jax.Array],
    window: int | None,
) -> jax.Array:
    """Takes one softmax over the keys of all `parts`, without joining or repeating them."""
    rows, _, count, size = q.shape
    heads = parts[0][0].shape[1]
    queries = q.reshape(rows, heads, -1, count, size)

    def product(by_row: jax.Array, shared: jax.Array, summed: int) -> jax.Array:
        """Sums `by_row`'s last axis against this one of `shared`, for each run of rows and head."""
        runs = by_row.reshape(len(shared), -1, *by_row.shape[1:]).astype(shared.dtype)
        axes = ((runs.ndim - 1,), (summed,)), ((0, 2), (0, 1))
        result = jax.lax.dot_general(runs, shared, axes, preferred_element_type=jnp.float32)
        return result.swapaxes(1, 2).reshape(*by_row.shape[:-1], -1)

    scores = jnp.concatenate([product(queries, keys, 3) for keys, _ in parts], axis=-1)
    of_keys = jnp.concatenate([p.repeat(rows // len(p), axis=0) for p in places], axis=-1)
    distance = (positions[:, :, None] - of_keys[:, None, :])[:, None, None]
    visible = (distance >= 0) & (distance < (window or UNUSED))
    weights = jax.nn.softmax(jnp.where(visible, scores / math.sqrt(size), MASKED))
    by_part = jnp.split(weights, np.cumsum([p.shape[1] for p in places[:-1]]), axis=-1)
    mixed = [product(own, values, 2) for own, (_, values) in zip(by_part, parts, strict=True)]
    return sum(mixed[1:], mixed[0]).reshape(q.shape)
