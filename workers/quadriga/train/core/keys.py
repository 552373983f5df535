"""Every random key is a pure function of the seed, the step and a microbatch's index."""

import enum

import jax
from jax.typing import ArrayLike


class KeyStream(enum.IntEnum):
    # Far from the small numbers that `init` and nnx.Rngs fold into the same seed.
    TRAIN_LOSS = 2**31
    TRAIN_DATA = 2**31 + 1
    EVAL_LOSS = 2**31 + 2
    EVAL_DATA = 2**31 + 3
    DATA_IDENTITY = 2**31 + 4
    ON_EVAL = 2**31 + 8
    TRAIN_ROLLOUT = 2**31 + 9
    EVAL_ROLLOUT = 2**31 + 10


def init_key(seed: int | jax.Array) -> jax.Array:
    """A program that takes the seed as input has its 32 bits in an int32."""
    return jax.random.key(seed if isinstance(seed, int) else seed.astype("uint32"))


def stream_key(seed: int | jax.Array, stream: KeyStream) -> jax.Array:
    return jax.random.fold_in(init_key(seed), int(stream))


def microbatch_key(stream: jax.Array, step: ArrayLike, index: ArrayLike) -> jax.Array:
    """`index` counts microbatches in the global batch, so it does not depend on the devices."""
    return jax.random.fold_in(jax.random.fold_in(stream, step), index)
