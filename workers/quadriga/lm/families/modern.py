"""The default family: rotary positions, RMSNorm, normalised queries and keys, and ReLU²."""

from dataclasses import replace

import numpy as np

from quadriga.lm.families import Features, Settings, llama, qwen3
from quadriga.lm.lazy_arrays import columns
from quadriga.train.core.arrays import Weights


def _as_qwen3(weights: Weights, settings: Settings) -> Weights:
    """ReLU²(x) is ReLU(x)·x, so it is exported as a gated MLP with the same matrix twice."""
    result, head_size = dict(weights), settings["head_size"]
    q_width, kv_width = settings["heads"] * head_size, settings["kv_heads"] * head_size
    parts = {"q": (0, q_width), "k": (q_width, kv_width), "v": (q_width + kv_width, kv_width)}
    for block in (f"blocks/{layer}" for layer in range(settings["layers"])):
        fused = result.pop(f"{block}/attention/qkv/kernel")
        for part, span in parts.items():
            result[f"{block}/attention/{part}/kernel"] = columns(fused, *span)
        for norm in ("q_norm", "k_norm"):
            result[f"{block}/attention/{norm}/scale"] = np.ones(head_size, np.float32)
        result[f"{block}/mlp/gate/kernel"] = weights[f"{block}/mlp/up/kernel"]
    return result


FAMILY = replace(
    llama.FAMILY,
    name="modern",
    features=Features(
        fused_qkv=True,
        parameter_free_qk_norm=True,
        gated_mlp=False,
        activation="relu2",
        zero_init=True,
    ),
    exported_as=qwen3.FAMILY.name,
    class_name=qwen3.FAMILY.class_name,
    exported_keys=lambda _: {"hidden_act": "relu"},
    exported_weights=_as_qwen3,
)
