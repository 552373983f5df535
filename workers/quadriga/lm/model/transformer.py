"""A decoder-only transformer, in three flavours.

gpt2:   learned positions, LayerNorm, biases, GELU, and the embedding reused as the output layer.
llama:  rotary positions, RMSNorm, SwiGLU, and a matrix each for queries, keys and values.
modern: rotary positions, RMSNorm, normalised queries and keys, ReLU².

Activations stay [tokens, width] throughout, since XLA's CPU kernels are fastest on plain matrices.
They are in the job's precision, and weights are cast to it where they are used.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from quadriga.lm.model.attention import attention
from quadriga.lm.model.config import Config
from quadriga.lm.model.kernels import gelu, matmul, normalize
from quadriga.train.core.precision import compute_dtype
from quadriga.train.parallel.mesh import TENSOR_AXIS

Keys = Iterator[jax.Array]
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Mixes queries, keys and values of the shape [batch, head, position, feature]."""

_CPU_ACTIVATION_BYTES = 2**30


def split_along(*axes: str | None) -> dict[str, Any]:
    """Flax's note of how a parameter is split under `tensor`. Without a mesh it does nothing."""
    return {"out_sharding": axes, "eager_sharding": False}


class Linear(nnx.Module):
    def __init__(
        self, config: Config, shape: tuple[int, int], key: jax.Array, *, last: bool, bias: bool
    ) -> None:
        """`last` marks a layer that writes to the residual stream. It starts small."""
        if config.architecture == "modern":
            deviation = 0.0 if last else 1 / math.sqrt(shape[0])
        else:
            deviation = 0.02 / math.sqrt(2 * config.layers) if last else 0.02
        # Splitting one layer by columns and the next by rows leaves one sum to exchange.
        rows, columns = (TENSOR_AXIS, None) if last else (None, TENSOR_AXIS)
        stack = (None,) if config.scan else ()
        kernel = deviation * jax.random.normal(key, shape)
        self.kernel = nnx.Param(kernel, **split_along(*stack, rows, columns))
        self.bias = nnx.Param(jnp.zeros(shape[1]), **split_along(*stack, columns)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul(x, self.kernel[...].astype(x.dtype))
        return y if self.bias is None else (y + self.bias[...]).astype(x.dtype)


class Norm(nnx.Module):
    """LayerNorm for gpt2, and else RMSNorm."""

    def __init__(self, config: Config, size: int) -> None:
        self.epsilon = config.norm_epsilon
        self.scale = nnx.Param(jnp.ones(size))
        self.bias = nnx.Param(jnp.zeros(size)) if config.is_gpt2 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = normalize(x, self.bias is not None, self.epsilon) * self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def rotations(config: Config, length: int) -> np.ndarray:
    """[cos and sin, position, pair of features]. Angles never pass through a narrow type."""
    rates = config.rope_theta ** -np.linspace(0, 1, config.head_size // 2, endpoint=False)
    if scaling := config.rope_scaling:  # Slows the pairs that turned little in the first context.
        turns = rates * scaling.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        rates = rates * (kept + (1 - kept) / scaling.factor)
    angles = np.outer(np.arange(length), rates)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def rotate(x: jax.Array, rotation: Any) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: Config, keys: Keys) -> None:
        self.config, width, bias = config, config.width, config.is_gpt2 or config.qkv_bias
        queries, shared = config.heads * config.head_size, config.kv_heads * config.head_size
        if config.is_llama:
            self.q, self.k, self.v = (
                Linear(config, (width, size), next(keys), last=False, bias=bias)
                for size in (queries, shared, shared)
            )
        else:
            shape = (width, queries + 2 * shared)
            self.qkv = Linear(config, shape, next(keys), last=False, bias=bias)
        if config.qk_norm:
            self.q_norm, self.k_norm = (Norm(config, config.head_size) for _ in "qk")
        self.out = Linear(config, (queries, width), next(keys), last=True, bias=config.is_gpt2)

    def __call__(self, x: jax.Array, rotation: Any, attend: Attend) -> jax.Array:
        config, length, size = self.config, rotation.shape[1], self.config.head_size
        if config.is_llama:
            parts = [self.q(x), self.k(x), self.v(x)]
        else:
            ends = [config.heads * size, (config.heads + config.kv_heads) * size]
            parts = jnp.split(self.qkv(x), ends, axis=-1)
        q, k, v = (p.reshape(len(x) // length, length, -1, size).swapaxes(1, 2) for p in parts)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if config.architecture == "modern":
            q, k = (normalize(part, False, config.norm_epsilon) for part in (q, k))
        if not config.is_gpt2:
            q, k = rotate(q, rotation), rotate(k, rotation)
        return self.out(attend(q, k, v).swapaxes(1, 2).reshape(len(x), -1))


class Mlp(nnx.Module):
    def __init__(self, config: Config, keys: Keys) -> None:
        self.config, shape, bias = config, (config.width, config.mlp_width), config.is_gpt2
        if config.is_llama:
            self.gate = Linear(config, shape, next(keys), last=False, bias=bias)
        self.up = Linear(config, shape, next(keys), last=False, bias=bias)
        self.down = Linear(config, shape[::-1], next(keys), last=True, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        up = self.up(x)
        if self.config.is_llama:
            return self.down(jax.nn.silu(self.gate(x)) * up)
        return self.down(gelu(up) if self.config.is_gpt2 else jnp.square(jax.nn.relu(up)))


class Block(nnx.Module):
    def __init__(self, config: Config, keys: Keys) -> None:
        self.rate = config.dropout
        self.attention_norm = Norm(config, config.width)
        self.attention = Attention(config, keys)
        self.mlp_norm = Norm(config, config.width)
        self.mlp = Mlp(config, keys)

    def __call__(self, x: jax.Array, rotation: Any, attend: Attend, key: Any = None) -> jax.Array:
        """With a random key, it drops out."""
        dropout = nnx.Dropout(self.rate, deterministic=key is None)
        first, second = (None, None) if key is None else jax.random.split(key)
        x += dropout(self.attention(self.attention_norm(x), rotation, attend), rngs=first)
        return x + dropout(self.mlp(self.mlp_norm(x)), rngs=second)


class Head(nnx.Module):
    def __init__(self, config: Config, key: jax.Array) -> None:
        deviation = 0.0 if config.architecture == "modern" else 0.02
        kernel = deviation * jax.random.normal(key, (config.width, config.vocabulary_size))
        self.kernel = nnx.Param(kernel, **split_along(None, TENSOR_AXIS))


class Transformer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        is_plain_lookup = config.architecture == "modern" and not config.tie_embeddings
        init = nnx.initializers.normal(1.0 if is_plain_lookup else 0.02)
        table: dict[str, Any] = {"features": config.width, "embedding_init": init, "rngs": rngs}
        by_token = split_along(TENSOR_AXIS, None)
        self.embed = nnx.Embed(config.vocabulary_size, embedding_metadata=by_token, **table)
        if config.is_gpt2:
            self.position = nnx.Embed(config.max_positions, **table)
        if not config.tie_embeddings:
            self.head = Head(config, rngs.params())
        matrices = 7 if config.is_llama else 4
        keys = [[rngs.params() for _ in range(matrices)] for _ in range(config.layers)]
        if config.scan:
            self.blocks: Any = jax.vmap(lambda own: Block(config, iter(own)))(jnp.array(keys))
        else:
            self.blocks = nnx.List([Block(config, iter(own)) for own in keys])
        self.final_norm = Norm(config, config.width)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)

    def __call__(self, tokens: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        """Maps [batch, position] token ids to logits for each next token."""
        logits = matmul(self.features(tokens, segments), self.output_kernel())
        return logits.astype(jnp.float32).reshape(*tokens.shape, -1)

    def output_kernel(self) -> jax.Array:
        if self.config.tie_embeddings:
            return self.embed.embedding[...].astype(compute_dtype()).T
        return self.head.kernel[...].astype(compute_dtype())

    def embed_tokens(self, tokens: jax.Array, positions: Any) -> jax.Array:
        x = self.embed(tokens)
        if self.config.is_gpt2:
            x += self.position.embedding[...][positions]
        return x.reshape(-1, self.config.width).astype(compute_dtype())

    def features(self, tokens: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        """What the output layer reads, as [tokens, width]."""
        config, length = self.config, tokens.shape[1]
        positions = slice(length) if segments is None else positions_in_documents(segments)
        x = self.dropout(self.embed_tokens(tokens, positions))
        # Rotary scores depend only on distance, so these need not restart with each document.
        rotation = rotations(config, length)
        stream = None if self.dropout.deterministic else self.dropout.rngs
        keys = None if stream is None else jax.random.split(stream(), config.layers)

        def layer(x: jax.Array, block_and_key: tuple[Block, Any]) -> tuple[jax.Array, None]:
            block, key = block_and_key
            return block(x, rotation, lambda q, k, v: attention(q, k, v, segments), key), None

        if needs_remat(config, x):
            layer = jax.checkpoint(layer, prevent_cse=not config.scan)
        if config.scan:
            return self.final_norm(jax.lax.scan(layer, x, (self.blocks, keys))[0])
        for index, block in enumerate(self.blocks):
            x, _ = layer(x, (block, None if keys is None else keys[index]))
        return self.final_norm(x)


def positions_in_documents(segments: jax.Array) -> jax.Array:
    places = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), places, 0)
    return places - jax.lax.cummax(starts, axis=1)


def needs_remat(config: Config, x: jax.Array) -> bool:
    """By default, whether the blocks would keep over a third of an accelerator's memory."""
    if config.remat is not None:
        return config.remat
    per_token = 8 * config.width + (3 if config.is_llama else 2) * config.mlp_width
    kept_bytes = config.layers * len(x) * per_token * x.dtype.itemsize
    memory = jax.local_devices()[0].memory_stats() or {}
    return bool(kept_bytes > (memory.get("bytes_limit", 0) / 3 or _CPU_ACTIVATION_BYTES))
