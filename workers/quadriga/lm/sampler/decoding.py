"""The program that the sampler compiles: it reads the prompts, then draws until all rows end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from quadriga.lm.model.transformer import Transformer
from quadriga.lm.sampler.cache import UNUSED, Cache, empty_cache, forward, written
from quadriga.lm.sampler.draw import draw
from quadriga.lm.sampler.weights import for_decoding, storage_dtype
from quadriga.train.core.precision import compute_dtype

_PREFILL_TOKENS = {"cpu": 32, "gpu": 2048, "tpu": 2048}
"""The fewest tokens, of all prompts together, for which a device's products are efficient."""
_EFFICIENT_TOKENS = 256
"""A CPU takes up to this many where prompts may be long, and a chunk's padding matters less."""
_SHORTEST_CHUNK = 16


@dataclass(frozen=True)
class Decoding:
    """The settings that a program is compiled for."""

    max_new_tokens: int
    completions: int
    is_greedy: bool
    top_k: int
    stop_tokens: tuple[int, ...]
    vocabulary_size: int
    platform: str
    on_tokens: Callable[[Any, Any], None] | None = None
    """It is called on the host with each token's index, and that token of every row."""


class Prompts(NamedTuple):
    tokens: Any
    """[prompt, position], padded at the end."""
    lengths: Any
    """A prompt of no length only fills the batch."""
    keys: Any


class Drawn(NamedTuple):
    """Each has a row for every completion."""

    tokens: Any
    lengths: Any
    stopped: Any


def decode(
    settings: Decoding,
    place: Callable[[Cache], Cache],
    model: Transformer,
    prompts: Prompts,
    temperature: Any,
    top_p: Any,
) -> Drawn:
    """`place` says how a cache is sharded."""
    most, count, limit = (
        settings.max_new_tokens,
        settings.completions,
        model.config.max_cached_positions,
    )
    length = min(prompts.tokens.shape[1] + most, limit)
    model, output_layer = for_decoding(model, settings.platform, most)
    hidden, shared = _prefill(model, prompts, length, settings.platform, place)
    starts = prompts.lengths.repeat(count)
    # A prompt that fills the context still gets one token, which is never read.
    allowed = jnp.where(starts > 0, jnp.minimum(most, jnp.maximum(limit - starts, 1)), 0)
    numbers = jnp.tile(jnp.arange(count), len(prompts.keys))
    keys = jax.vmap(jax.random.fold_in)(prompts.keys.repeat(count), numbers)

    def is_open(drawn: Drawn) -> Any:
        return ~drawn.stopped & (drawn.lengths < allowed)

    def extended(drawn: Drawn, logits: jax.Array, index: Any) -> Drawn:
        def draw_row(row: jax.Array, key: jax.Array) -> jax.Array:
            if settings.is_greedy:
                return row.argmax().astype(jnp.int32)
            return draw(row, jax.random.fold_in(key, index), temperature, settings.top_k, top_p)

        is_due = is_open(drawn)
        new = jnp.where(is_due, jax.vmap(draw_row)(logits[:, : settings.vocabulary_size], keys), 0)
        if settings.on_tokens:
            jax.debug.callback(settings.on_tokens, index, new)
        stops = is_due & jnp.isin(new, jnp.array(settings.stop_tokens, jnp.int32))
        return Drawn(
            drawn.tokens.at[:, index].set(new), drawn.lengths + is_due, drawn.stopped | stops
        )

    rows = len(starts)
    blank = Drawn(jnp.zeros((rows, most), jnp.int32), jnp.zeros(rows, jnp.int32), starts < 0)
    first = extended(blank, output_layer(hidden).repeat(count, axis=0), 0)
    if most == 1:
        return first

    def step(state: tuple[Any, Drawn, Cache, Cache]) -> tuple[Any, Drawn, Cache, Cache]:
        # Entries are written a step late. Written after they are read, caches would be copied.
        index, drawn, own, latest = state
        own = place(written(own, latest, jnp.maximum(index - 1, 0)))
        slots = jnp.arange(most)
        earlier = shared, (own, jnp.where(slots < index, starts[:, None] + slots, UNUSED))
        tokens, positions = drawn.tokens[:, index, None], starts[:, None] + index
        hidden, latest = forward(model, tokens, positions, length, earlier)
        return index + 1, extended(drawn, output_layer(hidden[:, 0]), index + 1), own, latest

    dtype = storage_dtype(settings.platform)
    own, latest = (empty_cache(model, rows, slots, dtype) for slots in (most, 1))
    start = jnp.int32(0), first, own, latest
    last: Drawn = jax.lax.while_loop(lambda state: is_open(state[1]).any(), step, start)[1]
    return last


def _prefill(
    model: Transformer,
    prompts: Prompts,
    length: int,
    platform: str,
    place: Callable[[Cache], Cache],
) -> tuple[jax.Array, tuple[Cache, jax.Array]]:
    """Gives each prompt's last hidden state, and the cache with its slots' positions.

    It takes a chunk at a time, which bounds the memory and skips the padding after the longest.
    """
    count, longest = prompts.tokens.shape
    at_once = max(_PREFILL_TOKENS[platform], min(longest // 8, _EFFICIENT_TOKENS))
    chunk = min(max(at_once // count, _SHORTEST_CHUNK), longest)
    tokens = jnp.pad(prompts.tokens, ((0, 0), (0, -longest % chunk)))
    slots = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)

    def read_chunk(index: Any, state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        (last, cache), start = state, index * chunk
        ids, positions = (jax.lax.dynamic_slice_in_dim(x, start, chunk, 1) for x in (tokens, slots))
        earlier = [(cache, jnp.where(slots < start, slots, UNUSED))]
        hidden, entries = forward(model, ids, positions, length, earlier)
        end = (prompts.lengths - 1 - start)[:, None]
        at_end = jnp.take_along_axis(hidden, end.clip(0, chunk - 1)[:, None], axis=1)[:, 0]
        return jnp.where(end >= 0, at_end, last), place(written(cache, entries, start))

    cache = empty_cache(model, count, tokens.shape[1], storage_dtype(platform))
    start = jnp.zeros((count, model.config.width), compute_dtype()), cache
    last, cache = jax.lax.fori_loop(0, -(-prompts.lengths.max() // chunk), read_chunk, start)
    return last, (cache, jnp.where(slots < prompts.lengths[:, None], slots, UNUSED))
