"""A transformer's block and its layers, assembled from the features that its family chooses.

Activations stay [tokens, width] throughout, since XLA's CPU kernels are fastest on plain matrices.
They are in the job's precision, and weights are cast to it where they are used.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.kernels import gelu, matmul, normalize, silu
from quadriga.lm.model.lora import Adapter
from quadriga.train.parallel.mesh import TENSOR_AXIS

Keys = Iterator[jax.Array]
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Rotates and attends. Queries, keys and values are each [batch, head, position, feature]."""

_OUTPUT_LAYERS = ("attention/out", "mlp/down")
"""These write to the residual stream, and so start small."""
_DENSE_OUTPUT = "dense_output"
_KEEP_DENSE_OUTPUTS = jax.checkpoint_policies.save_only_these_names(_DENSE_OUTPUT)
"""Keeping every product would keep an adapted layer's output twice, as its two terms."""
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": silu,
    "gelu": gelu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def split_along(*axes: str | None) -> dict[str, Any]:
    """Annotates a parameter for tensor parallelism. Without a mesh it has no effect."""
    return {"out_sharding": axes, "eager_sharding": False}


class Linear(nnx.Module):
    def __init__(self, config: TransformerConfig, path: str, keys: Keys) -> None:
        shape, key, last = config.dense_layers[path], next(keys), path in _OUTPUT_LAYERS
        is_qkv = path.startswith("attention/") and not last
        bias = config.features.biases or (is_qkv and config.qkv_bias)
        if config.features.zero_init:
            deviation = 0.0 if last else 1 / math.sqrt(shape[0])
        else:
            deviation = 0.02 / math.sqrt(2 * config.layers) if last else 0.02
        # Splitting one layer by columns and the next by rows needs only one all-reduce.
        rows, columns = (TENSOR_AXIS, None) if last else (None, TENSOR_AXIS)
        stack = (None,) if config.scan else ()
        kernel = deviation * jax.random.normal(key, shape)
        self.kernel = nnx.Param(kernel, **split_along(*stack, rows, columns))
        self.bias = nnx.Param(jnp.zeros(shape[1]), **split_along(*stack, columns)) if bias else None
        self.lora = (
            Adapter(
                config.lora,
                shape,
                jax.random.fold_in(key, 1),
                split_along(*stack, rows, None),
                split_along(*stack, None, columns),
            )
            if config.lora and path in config.adapted_layers
            else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul(x, self.kernel[...].astype(x.dtype))
        if self.lora is not None:
            y += self.lora(x)
        y = y if self.bias is None else (y + self.bias[...]).astype(x.dtype)
        return cast(jax.Array, checkpoint_name(y, _DENSE_OUTPUT))


class Norm(nnx.Module):
    def __init__(self, config: TransformerConfig, size: int) -> None:
        self.epsilon = config.norm_epsilon
        self.is_zero_centred = config.features.zero_centred_norms
        self.scale = nnx.Param(jnp.zeros(size) if self.is_zero_centred else jnp.ones(size))
        self.bias = nnx.Param(jnp.zeros(size)) if config.features.layer_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = normalize(x, self.bias is not None, self.epsilon)
        y *= 1 + jnp.float32(self.scale[...]) if self.is_zero_centred else self.scale[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, config: TransformerConfig, keys: Keys) -> None:
        self.config = config
        if config.features.fused_qkv:
            self.qkv = Linear(config, "attention/qkv", keys)
        else:
            self.q, self.k, self.v = (Linear(config, f"attention/{part}", keys) for part in "qkv")
        if config.qk_norm_over:
            heads = (
                (config.heads, config.kv_heads) if config.qk_norm_over == "all heads" else (1, 1)
            )
            self.q_norm, self.k_norm = (Norm(config, count * config.head_size) for count in heads)
        self.out = Linear(config, "attention/out", keys)

    def __call__(self, x: jax.Array, length: int, attend: Attend) -> jax.Array:
        config, size = self.config, self.config.head_size
        if config.features.fused_qkv:
            ends = [config.heads * size, (config.heads + config.kv_heads) * size]
            parts = jnp.split(self.qkv(x), ends, axis=-1)
        else:
            parts = [self.q(x), self.k(x), self.v(x)]
        if config.qk_norm_over == "all heads":
            parts = [self.q_norm(parts[0]), self.k_norm(parts[1]), parts[2]]
        q, k, v = (p.reshape(len(x) // length, length, -1, size).swapaxes(1, 2) for p in parts)
        if config.qk_norm_over == "each head":
            q, k = self.q_norm(q), self.k_norm(k)
        if config.features.parameter_free_qk_norm:
            q, k = (normalize(part, False, config.norm_epsilon) for part in (q, k))
        if config.query_pre_attn_scalar != size:  # The kernels divide by the root of `size`.
            q = (jnp.float32(q) * math.sqrt(size / config.query_pre_attn_scalar)).astype(q.dtype)
        return self.out(attend(q, k, v).swapaxes(1, 2).reshape(len(x), -1))


class Mlp(nnx.Module):
    def __init__(self, config: TransformerConfig, keys: Keys) -> None:
        self.config = config
        if config.features.fused_gate_up:
            self.gate_up = Linear(config, "mlp/gate_up", keys)
        else:
            if config.features.gated_mlp:
                self.gate = Linear(config, "mlp/gate", keys)
            self.up = Linear(config, "mlp/up", keys)
        self.down = Linear(config, "mlp/down", keys)

    def __call__(self, x: jax.Array) -> jax.Array:
        features = self.config.features
        activation = _ACTIVATIONS[features.activation]
        if features.fused_gate_up:
            gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
            return self.down(activation(gate) * up)
        up = self.up(x)
        return self.down(activation(self.gate(x)) * up if features.gated_mlp else activation(up))


class TransformerBlock(nnx.Module):
    def __init__(self, config: TransformerConfig, keys: Keys) -> None:
        self.rate = config.dropout
        before, after = config.features.input_norms, config.features.output_norms
        self.attention_norm = Norm(config, config.width) if before else None
        self.attention = Attention(config, keys)
        self.attention_output_norm = Norm(config, config.width) if after else None
        self.mlp_norm = Norm(config, config.width) if before else None
        self.mlp = Mlp(config, keys)
        self.mlp_output_norm = Norm(config, config.width) if after else None

    def __call__(
        self, x: jax.Array, length: int, attend: Attend, key: Any = None, remat_mlp: bool = False
    ) -> jax.Array:
        """Applies dropout only if it is given a random key."""
        dropout = nnx.Dropout(self.rate, deterministic=key is None)
        first, second = (None, None) if key is None else jax.random.split(key)
        mixed = self.attention(_normed(self.attention_norm, x), length, attend)
        x += dropout(_normed(self.attention_output_norm, mixed), rngs=first)

        def mlp(x: jax.Array) -> jax.Array:
            return _normed(self.mlp_output_norm, self.mlp(_normed(self.mlp_norm, x)))

        keeping_products = jax.checkpoint(mlp, policy=_KEEP_DENSE_OUTPUTS)
        return x + dropout(keeping_products(x) if remat_mlp else mlp(x), rngs=second)


def _normed(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
