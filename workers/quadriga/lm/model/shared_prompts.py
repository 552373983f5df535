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
    is_common: jax.Array | None = None
    """Which positions hold the start of every prompt, which lies in the very first text."""

    @classmethod
    def of(
        cls,
        shared: jax.Array,
        lengths: jax.Array,
        slots: int,
        longest: int,
        common: jax.Array | None = None,
    ) -> Self:
        """`shared` has each row's prompt length, and `lengths` those of its continuations.

        No prompt with one continuation has more than `longest` tokens.

        With `common`, the rows are packed: each prompt follows the continuations before it at once,
        over the rows' ends, and without that many first tokens, which all prompts have in common.
        """
        packed = common is not None
        (rows, count), longest = lengths.shape, longest if packed else min(longest, slots)
        longest += -longest % _FUSED_MULTIPLE[jax.default_backend()]
        slot, position = jnp.arange(rows * slots).reshape(rows, slots), jnp.arange(longest)
        shared = jnp.asarray(shared)[:, None]
        ends = shared + jnp.cumsum(lengths, axis=1)
        skipped = (jnp.arange(rows)[:, None] > 0) * (0 if common is None else common)
        sizes = ends[:, -1:] - skipped if packed else jnp.full((rows, 1), slots)
        ends += jnp.cumsum(sizes, axis=0) - sizes - skipped
        shifts = ends - lengths - shared
        text = jnp.searchsorted(ends.ravel()[:-1], slot, side="right", method="compare_all")
        positions = slot - shifts.ravel()[text]
        is_real = (positions >= 0) & (slot < ends[-1, -1])
        is_shared = position < shared
        is_held = (skipped[..., None] <= position) & (position < (shared + lengths)[..., None])
        is_held &= ~is_shared[:, None] | (jnp.arange(count) == 0)[:, None]
        return cls(
            jnp.where(is_real, positions, 0),
            jnp.where(
                is_real & (positions >= shared.ravel()[text // count]), text % count, _NOWHERE
            ),
            is_shared,
            jnp.where(is_real, text * longest + positions, _NOWHERE),
            jnp.where(is_held, shifts[..., None] + position, _NOWHERE),
            None if common is None else position < common,
        )

    @property
    def longest(self) -> int:
        return self.is_shared.shape[1]

    @property
    def is_text(self) -> jax.Array:
        """Which positions of each text that attention sees are not padding, as [text, position]."""
        return ((self.slots != _NOWHERE) | self.is_shared[:, None]).reshape(-1, self.longest)

    def attend(self, attention: Callable[..., jax.Array], *qkv: jax.Array) -> jax.Array:
        """Applies a causal `attention` to each text. Arrays are [row, head, slot, feature]."""

        # The texts repeat their prompts and are padded, so the backward pass makes them again.
        @functools.partial(jax.checkpoint, policy=keep_attention)
        def attend(*qkv: jax.Array) -> jax.Array:
            mixed = attention(*map(self._as_texts, qkv))
            return _moved(_by_token(mixed), self.places, self.slots).swapaxes(1, 2)

        mixed: jax.Array = attend(*qkv)
        return mixed

    def _as_texts(self, x: jax.Array) -> jax.Array:
        texts = _moved(_by_token(x), self.slots, self.places)
        texts = jnp.where(self.is_shared[:, None, :, None, None], texts[:, :1], texts)
        if self.is_common is not None:
            texts = jnp.where(self.is_common[:, None, None], texts[:1, :1], texts)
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
