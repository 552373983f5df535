"""Puts a model's weights in the form that decodes fastest, once before the first token."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from quadriga.lm.model.layers import Linear
from quadriga.lm.model.transformer import Transformer
from quadriga.train.core.precision import compute_dtype
from quadriga.train.core.row_major import row_major
from quadriga.train.core.tree_paths import map_nodes

OutputLayer = Callable[[jax.Array], jax.Array]

_MOST_COPIED_BYTES = 2**31
"""This is fixed, since all hosts must compile the same program to draw the same tokens."""
_FEWEST_TOKENS_FOR_A_COPY = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransposedLinear:
    """A dense layer for a few rows on a CPU, in float32.

    XLA repacks the right side of a product at each call, and reads the left side where it lies.
    So the weights go on the left, which takes a third less time.
    """

    kernel: jax.Array
    """[output, input]"""
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        # The barriers keep XLA from folding the transpositions into the product.
        stored: Any = jax.lax.optimization_barrier
        y: jax.Array = stored(self.kernel @ stored(jnp.float32(x).T)).T
        return (y if self.bias is None else y + self.bias).astype(x.dtype)


def storage_dtype(platform: str) -> Any:
    """A CPU has no bfloat16 kernel for thin products, and would widen their factors each time."""
    return jnp.float32 if platform == "cpu" else compute_dtype()


def for_decoding(model: Transformer, platform: str, tokens: int) -> tuple[Transformer, OutputLayer]:
    """Gives the model to decode that many `tokens` with, and its output layer."""
    model = copy.copy(model)
    if platform != "cpu":
        model.blocks = map_nodes(_is_linear, _narrowed, model.blocks)
        kernel = model.output_kernel()
        return model, lambda x: jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
    leaves = jax.tree.leaves(model.blocks)
    is_small = 4 * sum(leaf.size for leaf in leaves) <= _MOST_COPIED_BYTES
    is_converted = compute_dtype() != jnp.float32 or any(x.dtype != jnp.float32 for x in leaves)
    is_copied = is_converted or (is_small and tokens >= _FEWEST_TOKENS_FOR_A_COPY)
    model.embed = jax.tree.map(jnp.float32, model.embed)
    if is_copied:
        model.blocks = nnx.List(map_nodes(_is_linear, _transposed, _listed_blocks(model)))
        model.config = dataclasses.replace(model.config, scan=False)
    kernel = jnp.float32(model.output_kernel())
    if is_copied or model.config.tie_embeddings:  # An embedding lies transposed already.
        layer = TransposedLinear(row_major(kernel.T))
        return model, lambda x: layer(jnp.float32(x))
    return model, lambda x: x @ kernel


def _is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def _narrowed(layer: Linear) -> Any:
    """Casts the matrices that are wider than the job's precision. Narrow ones are not copied."""
    dtype = compute_dtype()
    return jax.tree.map(lambda x: x.astype(dtype) if x.itemsize > dtype.itemsize else x, layer)


def _transposed(layer: Linear) -> TransposedLinear:
    kernel = jnp.float32(layer.kernel[...])
    if (lora := layer.lora) is not None:
        kernel += lora.a[...] @ (lora.scale * lora.b[...])
    bias = None if layer.bias is None else jnp.float32(layer.bias[...])
    return TransposedLinear(row_major(kernel.T), bias)


def _listed_blocks(model: Transformer) -> list[Any]:
    """A scan would copy each layer's weights out of their stack for every token."""
    if not model.config.scan:
        return list(model.blocks)
    layer = functools.partial(jax.lax.index_in_dim, keepdims=False)
    indices = range(model.config.layers)
    return [jax.tree.map(functools.partial(layer, index=i), model.blocks) for i in indices]
