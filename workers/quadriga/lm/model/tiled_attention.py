"""Flash attention (Dao et al., 2022) in plain JAX, for packed rows on CPUs, in float32.

Rows are cut into tiles of positions. A tile of queries is scored against one tile of keys at a
time, from the tile in which its first document or its window starts up to its own. So keys that it
cannot see cost nothing, scores stay in the cache, and the program's size is the same at any length.

A tile is [key head, position, feature]. The queries of all heads that share a key head lie end to
end in it, so keys are not repeated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from quadriga.lm.model.kernels import Arrays

MASKED = -1e30

_TILE = 64


class _Spans(NamedTuple):
    """The first and the last key that each query sees, counted through all rows."""

    first: jax.Array
    last: jax.Array


def tiled(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, window: int | None = None
) -> jax.Array:
    (batch, heads, length, size), key_heads = q.shape, k.shape[1]
    padding = (0, -length % _TILE)

    def cut(part: jax.Array) -> jax.Array:
        part = jnp.pad(jnp.float32(part), [(0, 0), (0, 0), padding, (0, 0)])
        part = part.reshape(*part.shape[:2], -1, _TILE, size).swapaxes(1, 2)
        return part.reshape(batch * part.shape[1], key_heads, -1, size)

    last = jnp.arange(batch * (length + padding[1]), dtype=jnp.int32).reshape(batch, -1)
    first = jnp.broadcast_to(last[:, :1], last.shape)
    if segments is not None:
        segments = jnp.pad(segments, [(0, 0), padding], mode="edge")
        is_start = segments != jnp.roll(segments, 1, axis=1)
        first = jax.lax.cummax(jnp.where(is_start, last, first), axis=1)
    if window:
        first = jnp.maximum(first, last - window + 1)
    spans = _Spans(*(jnp.tile(end.reshape(-1, _TILE), heads // key_heads) for end in (first, last)))
    # Fused with the model's own transpositions, those into tiles and back are far slower.
    q, k, v = map(jax.lax.optimization_barrier, (q, k, v))
    mixed = _attend(cut(q) * size**-0.5, cut(k), cut(v), spans)
    mixed = mixed.reshape(batch, -1, heads, _TILE, size).swapaxes(1, 2)
    mixed = mixed.reshape(batch, heads, -1, size)[:, :, :length].astype(q.dtype)
    return cast(jax.Array, jax.lax.optimization_barrier(mixed))


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, spans: _Spans) -> jax.Array:
    return _forward(q, k, v, spans)[0]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, spans: _Spans) -> tuple[jax.Array, Any]:
    def attend(tile: tuple[jax.Array, _Spans]) -> Arrays:
        queries, span = tile

        def add(index: jax.Array, so_far: Arrays) -> Arrays:
            mixed, total, peak = so_far
            scores = _scores(queries, span, k, index)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            # A query that has seen no key yet gathers nonsense, which its first key scales to 0.
            weights, kept = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = total * kept + weights.sum(axis=-1, keepdims=True)
            return mixed * kept + weights @ _tile(v, index), total, new_peak

        zeros = jnp.zeros_like(queries)
        mixed, total, peak = _over_keys(span, add, zeros, zeros[..., :1], zeros[..., :1] + MASKED)
        return mixed / total, peak + jnp.log(total)

    mixed, normalizers = jax.lax.map(attend, (q, spans))
    return mixed, (k, v, (q, spans, mixed, normalizers))


def _backward(saved: Any, grads: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    k, v, tiles = saved

    def differentiate(kv_grads: Arrays, tile: Any) -> tuple[Arrays, jax.Array]:
        queries, span, mixed, normalizer, grad = tile
        expected = (grad * mixed).sum(axis=-1, keepdims=True)

        def add(index: jax.Array, so_far: Arrays) -> Arrays:
            query_grad, k_grad, v_grad = so_far
            weights = jnp.exp(_scores(queries, span, k, index) - normalizer)
            errors = weights * (grad @ _tile(v, index).mT - expected)
            return (
                query_grad + errors @ _tile(k, index),
                _add_to_tile(k_grad, index, errors.mT @ queries),
                _add_to_tile(v_grad, index, weights.mT @ grad),
            )

        query_grad, *sums = _over_keys(span, add, jnp.zeros_like(grad), *kv_grads)
        return tuple(sums), query_grad

    zeros: Arrays = jnp.zeros_like(k), jnp.zeros_like(v)
    (k_grad, v_grad), q_grad = jax.lax.scan(differentiate, zeros, (*tiles, grads))
    return q_grad, k_grad, v_grad, None


_attend.defvjp(_forward, _backward)


def _over_keys(span: _Spans, add: Callable[[Any, Arrays], Arrays], *initial: jax.Array) -> Arrays:
    """Folds `add` over the indices of the tiles of keys that a tile of queries sees."""
    return tuple(jax.lax.fori_loop(span.first[0] // _TILE, span.last[0] // _TILE + 1, add, initial))


def _scores(queries: jax.Array, span: _Spans, k: jax.Array, index: jax.Array) -> jax.Array:
    places = index * _TILE + jnp.arange(_TILE, dtype=jnp.int32)
    visible = (span.first[:, None] <= places) & (places <= span.last[:, None])
    return jnp.where(visible, queries @ _tile(k, index).mT, MASKED)


def _tile(tiles: jax.Array, index: jax.Array) -> Any:
    return jax.lax.dynamic_index_in_dim(tiles, index, keepdims=False, allow_negative_indices=False)


def _add_to_tile(tiles: jax.Array, index: jax.Array, part: jax.Array) -> Any:
    total = _tile(tiles, index) + part
    return jax.lax.dynamic_update_index_in_dim(tiles, total, index, 0, allow_negative_indices=False)
