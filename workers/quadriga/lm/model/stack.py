"""Runs a model's blocks, listed or stacked, so that those of one kind share one trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from quadriga.lm.model.config import LayerKind
from quadriga.lm.model.fused_attention import keep_attention

Mix = Callable[..., Any]
"""The part of a block that differs between kinds: its rotary positions and its attention."""
Step = Callable[[Any, jax.Array, Mix, Any], tuple[jax.Array, Any]]
"""Takes a block, the activations, its `Mix` and its own input. Gives activations and an output."""


def run_blocks(
    blocks: Any,
    x: jax.Array,
    inputs: Any,
    step: Step,
    kinds: Sequence[LayerKind],
    mix_for: Callable[[LayerKind], Mix],
    *,
    scan: bool,
    remat: bool = False,
) -> tuple[jax.Array, Any]:
    """`inputs` is None or has an item per block. With `scan`, it and the outputs are stacks."""
    mixes = {kind: mix_for(kind) for kind in dict.fromkeys(kinds)}

    def layer_of(*choices: Mix) -> Any:
        def layer(x: jax.Array, given: tuple[Any, Any, Any]) -> tuple[jax.Array, Any]:
            block, own, choice = given
            # The branches hold no weights, so sharding and casts treat every block alike.
            chosen = functools.partial(jax.lax.switch, choice, choices)
            return step(block, x, choices[0] if choice is None else chosen, own)

        if remat:
            return jax.checkpoint(layer, policy=keep_attention, prevent_cse=not scan)
        return layer

    if scan:
        choices = np.array([*map(list(mixes).index, kinds)], np.int32) if len(mixes) > 1 else None
        return jax.lax.scan(layer_of(*mixes.values()), x, (blocks, inputs, choices))
    layers = {kind: layer_of(mix) for kind, mix in mixes.items()}
    if isinstance(x, jax.core.Tracer):  # Outside a trace, each call would compile it again.
        layers = {kind: jax.jit(layer) for kind, layer in layers.items()}
    outputs = []
    for index, (block, kind) in enumerate(zip(blocks, kinds, strict=True)):
        x, output = layers[kind](x, (block, None if inputs is None else inputs[index], None))
        outputs.append(output)
    return x, outputs
