"""Draws a token from logits, exactly, with no sort and no noise for each entry."""

from typing import Any

import jax
import jax.numpy as jnp

_BLOCK = 256


def draw(
    logits: jax.Array, key: jax.Array, temperature: Any, top_k: int = 0, top_p: Any = None
) -> jax.Array:
    """Takes one row of logits, and filters it as `transformers` does, in this order."""
    weights = jnp.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(logits):
        weights = jnp.where(logits < jax.lax.top_k(logits, top_k)[0].min(), 0, weights)
    weights = jnp.pad(weights, (0, -len(weights) % _BLOCK))
    return _by_weight(weights, key) if top_p is None else _from_nucleus(weights, key, top_p)


def _by_weight(weights: jax.Array, key: jax.Array) -> jax.Array:
    """Draws a block by its total, and then one of its tokens."""
    blocks, (first, second) = weights.reshape(-1, _BLOCK), jax.random.split(key)
    block = jax.random.categorical(first, jnp.log(blocks.sum(axis=1)))
    within = jax.random.categorical(second, jnp.log(blocks[block]))
    return (block * _BLOCK + within).astype(jnp.int32)


def _from_nucleus(weights: jax.Array, key: jax.Array, top_p: Any) -> jax.Array:
    """A token is in the nucleus if the likelier ones hold less than `top_p` of the total.

    A draw from outside rules out all that are no likelier than it, so few rounds are needed.
    """
    limit = top_p * weights.sum()

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        round_, floor, *_ = state
        token = _by_weight(jnp.where(weights > floor, weights, 0), jax.random.fold_in(key, round_))
        likelier = jnp.where(weights > weights[token], weights, 0).sum()
        return round_ + 1, weights[token], token, (likelier >= limit) & (likelier > 0)

    start = jnp.int32(0), jnp.float32(0), jnp.int32(0), True
    token: jax.Array = jax.lax.while_loop(lambda state: state[3], attempt, start)[2]
    return token
