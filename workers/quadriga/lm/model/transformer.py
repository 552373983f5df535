"""A decoder-only transformer: its embedding, its blocks and its output layer."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from quadriga.lm.model.attention import attention
from quadriga.lm.model.config import LayerKind, TransformerConfig
from quadriga.lm.model.kernels import matmul
from quadriga.lm.model.layers import Norm, TransformerBlock, split_along
from quadriga.lm.model.rotary import positions_in_documents, rotate, rotations
from quadriga.lm.model.shared_prompts import SharedPrompts
from quadriga.lm.model.stack import Mix, run_blocks
from quadriga.train.core.embedding import lookup
from quadriga.train.core.precision import compute_dtype
from quadriga.train.core.tree_paths import named_leaves
from quadriga.train.parallel.footprint import accelerator_bytes
from quadriga.train.parallel.mesh import TENSOR_AXIS

CachedAttend = Callable[[Any, jax.Array, jax.Array, jax.Array, int | None], tuple[jax.Array, Any]]
"""Takes a layer's cache, queries, keys, values and window. Gives its attention and next cache."""
Recomputed = Literal["nothing", "mlp", "block"]
"""What the backward pass computes again. Of the MLP it is only the work between the products."""

_CPU_ACTIVATION_BYTES: tuple[tuple[Recomputed, int], ...] = (("block", 2**31), ("mlp", 2**29))


class Head(nnx.Module):
    def __init__(self, config: TransformerConfig, key: jax.Array) -> None:
        deviation = 0.0 if config.features.zero_init else 0.02
        kernel = deviation * jax.random.normal(key, (config.width, config.vocabulary_size))
        self.kernel = nnx.Param(kernel, **split_along(None, TENSOR_AXIS))


class Transformer(nnx.Module):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        has_unit_scale = config.features.zero_init and not config.tie_embeddings
        init = nnx.initializers.normal(1.0 if has_unit_scale else 0.02)
        table: dict[str, Any] = {"features": config.width, "embedding_init": init, "rngs": rngs}
        by_token = split_along(TENSOR_AXIS, None)
        self.embed = nnx.Embed(config.vocabulary_size, embedding_metadata=by_token, **table)
        if not config.features.rotary_positions:
            self.position = nnx.Embed(config.max_positions, **table)
        if not config.tie_embeddings:
            self.head = Head(config, rngs.params())
        keys = [[rngs.params() for _ in config.dense_layers] for _ in range(config.layers)]
        if config.scan:
            self.blocks: Any = jax.vmap(lambda own: TransformerBlock(config, iter(own)))(
                jnp.array(keys)
            )
        else:
            self.blocks = nnx.List([TransformerBlock(config, iter(own)) for own in keys])
        self.final_norm = Norm(config, config.width)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs if config.dropout else None)

    def __call__(self, tokens: jax.Array, segments: jax.Array | None = None) -> jax.Array:
        """Maps [batch, position] token ids to logits for each next token."""
        logits = matmul(self.hidden_states(tokens, segments), self.output_kernel())
        return logits.astype(jnp.float32).reshape(*tokens.shape, -1)

    def output_kernel(self) -> jax.Array:
        if self.config.tie_embeddings:
            return self.embed.embedding[...].astype(compute_dtype()).T
        return self.head.kernel[...].astype(compute_dtype())

    def embed_tokens(self, tokens: jax.Array, positions: Any) -> jax.Array:
        x: jax.Array = jnp.float32(lookup(self.embed.embedding[...], tokens))
        if self.config.features.scales_embedding:
            x *= math.sqrt(self.config.width)
        if not self.config.features.rotary_positions:
            table = self.position.embedding[...]
            x += table[positions] if isinstance(positions, slice) else lookup(table, positions)
        return x.reshape(-1, self.config.width).astype(compute_dtype())

    def hidden_states(
        self,
        tokens: jax.Array,
        segments: jax.Array | None = None,
        *,
        shared: SharedPrompts | None = None,
    ) -> jax.Array:
        """Gives the hidden states that the output layer reads, as [tokens, width].

        A row holds one text, or several as either `segments` or `shared` describes them.
        """
        config, slots = self.config, tokens.shape[1]
        positions = slice(slots) if segments is None else positions_in_documents(segments)
        length, positions = (shared.longest, shared.positions) if shared else (slots, positions)
        x = self.dropout(self.embed_tokens(tokens, positions))
        stream = None if self.dropout.deterministic else self.dropout.rngs
        keys = None if stream is None else jax.random.split(stream(), config.layers)
        recomputed = recomputed_part(config, x)

        def mix_for(kind: LayerKind) -> Mix:
            # Rotary scores depend only on distance, so these need not restart with each document.
            rotation = rotations(config, kind, length, shared.is_text if shared else segments)

            def mix(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
                return attention(rotate(q, rotation), rotate(k, rotation), v, segments, kind.window)

            return functools.partial(shared.attend, mix) if shared else mix

        def step(block: TransformerBlock, x: jax.Array, mix: Mix, key: Any) -> tuple[Any, None]:
            return block(x, slots, mix, key, remat_mlp=recomputed == "mlp"), None

        kinds, remat = config.layer_kinds(length), recomputed == "block"
        x, _ = run_blocks(self.blocks, x, keys, step, kinds, mix_for, scan=config.scan, remat=remat)
        return self.final_norm(x)

    def decode(
        self, tokens: jax.Array, positions: Any, length: int, attend: CachedAttend, caches: Any
    ) -> tuple[jax.Array, Any]:
        """Gives the [batch, position, width] hidden states of some tokens, and the next caches.

        `positions` has the shape of `tokens`, and lies below `length`. `caches` is what the last
        call gave, or None at first. `attend` is traced once for each kind of layer, and scales
        its scores by the head size alone.
        """
        config = self.config

        def mix_for(kind: LayerKind) -> Mix:
            table = rotations(config, kind, length)
            rotation = None if table is None else jnp.asarray(table)[:, positions[:, None]]
            return lambda cache, q, k, v: attend(
                cache, rotate(q, rotation), rotate(k, rotation), v, kind.window
            )

        def step(block: TransformerBlock, x: jax.Array, mix: Mix, cache: Any) -> tuple[Any, Any]:
            def attend_and_keep(*qkv: jax.Array) -> Any:
                nonlocal cache
                mixed, cache = mix(cache, *qkv)
                return mixed

            x = block(x, tokens.shape[1], attend_and_keep)
            return x, cache

        x, kinds = self.embed_tokens(tokens, positions), config.layer_kinds(length)
        x, caches = run_blocks(self.blocks, x, caches, step, kinds, mix_for, scan=config.scan)
        return self.final_norm(x).reshape(*tokens.shape, -1), caches


def abstract_model(config: TransformerConfig) -> Any:
    """Builds the model with a ShapeDtypeStruct for each weight, and without dropout's state."""
    return jax.eval_shape(lambda: Transformer(replace(config, dropout=0.0), nnx.Rngs(0)))


def leaf_shapes(config: TransformerConfig) -> dict[str, tuple[int, ...]]:
    """Traces only one block, since tracing each of a deep model's takes seconds."""
    shapes = {}
    for name, leaf in named_leaves(abstract_model(replace(config, layers=1)), "").items():
        if not name.startswith("blocks/"):
            shapes[name] = leaf.shape
        elif config.scan:
            shapes[name] = (config.layers, *leaf.shape[1:])
        else:
            within = name.removeprefix("blocks/0/")
            shapes |= {f"blocks/{index}/{within}": leaf.shape for index in range(config.layers)}
    return shapes


def recomputed_part(config: TransformerConfig, x: jax.Array) -> Recomputed:
    """By default, blocks are recomputed if their activations would fill a third of the device.

    A CPU has fixed limits, since the hosts of a gang must compile the same program.
    """
    if config.remat is not None:
        return "block" if config.remat else "nothing"
    per_token = 8 * config.width + config.mlp_matrices * config.mlp_width
    kept_bytes = config.layers * len(x) * per_token * x.dtype.itemsize
    if limit := accelerator_bytes():
        return "block" if kept_bytes > limit / 3 else "nothing"
    return next((part for part, most in _CPU_ACTIVATION_BYTES if kept_bytes > most), "nothing")
