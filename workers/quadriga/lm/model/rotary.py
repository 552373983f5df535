"""Rotary positions (RoPE), and the ways in which models stretch them to a longer context."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.lm.model.config import LayerKind, RopeScaling, TransformerConfig


def rotations(
    config: TransformerConfig, kind: LayerKind, length: int, segments: jax.Array | None = None
) -> Any:
    """Gives RoPE's table, [cos and sin, position, channel pair], or None for a layer without it.

    LongRoPE has other rates for a text that outgrows the first context. Where that can differ
    between the documents of a row, the table is [cos and sin, batch, 1, position, channel pair].
    """
    if kind.rope_theta is None:
        return None
    scaling = kind.rope_scaling
    rates = kind.rope_theta ** -np.linspace(0, 1, config.rotary_size // 2, endpoint=False)
    gain = _gain(scaling, config.max_positions) if scaling else 1.0

    def table(rates: np.ndarray) -> Any:
        angles = np.outer(np.arange(length), rates)  # In float64, to be exact far into the context.
        return (gain * np.stack([np.cos(angles), np.sin(angles)])).astype(np.float32)

    if not scaling or scaling.rope_type != "longrope":
        return table(_slowed(rates, scaling, kind.rope_theta) if scaling else rates)
    if length <= scaling.original_max_position_embeddings:
        return table(rates / scaling.short_factor)
    if segments is None:
        return table(rates / scaling.long_factor)
    sizes = (
        positions_in_documents(segments) + positions_in_documents(segments[:, ::-1])[:, ::-1] + 1
    )
    is_long = sizes[:, None, :, None] > scaling.original_max_position_embeddings
    long, short = (table(rates / f) for f in (scaling.long_factor, scaling.short_factor))
    return jnp.where(is_long, long[:, None, None], short[:, None, None])


def rotate(x: jax.Array, rotation: Any) -> jax.Array:
    """Channels beyond those of the table stay as they are."""
    if rotation is None:
        return x
    cos, sin = rotation
    pairs = cos.shape[-1]
    ends = [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs]
    first, second, *rest = jnp.split(x, ends, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin, *rest]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def positions_in_documents(segments: jax.Array) -> jax.Array:
    places = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), places, 0)
    return places - jax.lax.cummax(starts, axis=1)


def _slowed(rates: np.ndarray, scaling: RopeScaling, theta: float) -> np.ndarray:
    """Llama 3 and YaRN keep the rates that turn often within the first context."""
    context = scaling.original_max_position_embeddings
    kept: Any = 0
    if scaling.rope_type == "llama3":
        ends = np.array([scaling.low_freq_factor, scaling.high_freq_factor])
        kept = np.interp(rates * context / (2 * np.pi), ends, [0, 1])
    elif scaling.rope_type == "yarn":
        fast, slow = (  # The channel pairs that turn this many times.
            len(rates) * math.log(context / (2 * math.pi * turns), theta)
            for turns in (scaling.beta_fast or 32, scaling.beta_slow or 1)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * len(rates) - 1)
        kept = 1 - np.clip((np.arange(len(rates)) - first) / (last - first or 1e-3), 0, 1)
    slowed: np.ndarray = rates * (kept + (1 - kept) / scaling.factor)
    return slowed


def _gain(scaling: RopeScaling, max_positions: int) -> float:
    """YaRN and LongRoPE lengthen queries and keys, which sharpens attention over more keys."""
    if scaling.attention_factor or scaling.rope_type not in ("yarn", "longrope"):
        return scaling.attention_factor or 1.0
    context = scaling.original_max_position_embeddings
    stretch = max(scaling.factor or max_positions / context, 1)
    if scaling.rope_type == "yarn":
        return 1 + 0.1 * math.log(stretch)
    return math.sqrt(1 + math.log(stretch, context))
