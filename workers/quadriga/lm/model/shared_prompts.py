"""Rows that hold a prompt once, and after it several continuations of it, end to end.

The dense layers then compute each prompt once, and no padding between continuations. Only
attention sees ordinary rows: one for each continuation, with the prompt before it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from quadriga.lm.model.fused_attention import keep_attention

_NOWHERE = -1
_FUSED_MULTIPLE = {"cpu": 1, "gpu": 2, "tpu": 128}
"""The fused attention kernels take only multiples of these lengths."""


@dataclass(frozen=True)
class SharedPrompts:
    positions: jax.Array
    """Each slot's position in its own text, as [row, slot]."""
    continuation: jax.Array
    """Which continuation each slot belongs to, as [row, slot]. It is -1 for prompts and padding."""
    is_shared: jax.Array
    """Which positions of a row's texts hold its prompt, as [row, position]."""
    places: jax.Array
    """Each slot's index in [row, continuation, position]. A prompt lies in the first text."""
    slots: jax.Array
    """The inverse of `places`."""

    @classmethod
    def of(cls, shared: jax.Array, lengths: jax.Array, slots: int, longest: int) -> Self:
        """`shared` has each row's prompt length, and `lengths` those of its continuations.

        No prompt with one continuation has more than `longest` tokens.
        """
        (rows, count), longest = lengths.shape, min(longest, slots)
        longest += -longest % _FUSED_MULTIPLE[jax.default_backend()]
        slot, position, row = jnp.arange(slots), jnp.arange(longest), jnp.arange(rows)[:, None]
        shared = shared[:, None]
        ends = shared + jnp.cumsum(lengths, axis=1)
        shifts = ends - lengths - shared
        own = (slot[:, None] >= ends[:, None, :-1]).sum(axis=-1)
        is_real = slot < ends[:, -1:]
        positions = jnp.where(is_real, slot - jnp.take_along_axis(shifts, own, axis=1), 0)
        is_shared = position < shared
        is_held = position < (shared + lengths)[..., None]
        is_held &= ~is_shared[:, None] | (jnp.arange(count) == 0)[:, None]
        return cls(
            positions,
            jnp.where(is_real & (slot >= shared), own, _NOWHERE),
            is_shared,
            jnp.where(is_real, (row * count + own) * longest + positions, _NOWHERE),
            jnp.where(is_held, (row * slots + shifts)[..., None] + position, _NOWHERE),
        )

    @property
    def longest(self) -> int:
        return self.is_shared.shape[1]

    def attend(self, attention: Callable[..., jax.Array], *qkv: jax.Array) -> jax.Array:
        """Applies a causal `attention` to each text. Arrays are [row, head, slot, feature]."""

        # The texts repeat their prompts and are padded, so the backward pass makes them again.
        @functools.partial(jax.checkpoint, policy=keep_attention)
        def attend(*qkv: jax.Array) -> jax.Array:
            mixed = attention(*map(self._as_texts, qkv))
            return _moved(_by_token(mixed), self.places, self.slots).swapaxes(1, 2)

        return attend(*qkv)

    def _as_texts(self, x: jax.Array) -> jax.Array:
        texts = _moved(_by_token(x), self.slots, self.places)
        texts = jnp.where(self.is_shared[:, None, :, None, None], texts[:, :1], texts)
        return texts.reshape(-1, *texts.shape[2:]).swapaxes(1, 2)


def _by_token(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


@jax.custom_vjp
def _moved(x: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    """Gives `x[sources]`, and zeros for no source. Its gradient is a gather too, not a scatter."""
    return jnp.where(sources[..., None, None] < 0, 0, x.at[sources].get(mode="clip"))


def _moved_back(indices: tuple[jax.Array, ...], grad: jax.Array) -> tuple[jax.Array, None, None]:
    sources, destinations = indices
    return _moved(grad.reshape(-1, *grad.shape[-2:]), destinations.ravel(), sources), None, None


_moved.defvjp(lambda x, *indices: (_moved(x, *indices), indices), _moved_back)
