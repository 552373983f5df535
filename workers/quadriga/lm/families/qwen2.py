"""Qwen2: a Llama with biases on its queries, keys and values. Its last layers may slide."""

from dataclasses import replace
from typing import Any

from quadriga.lm.families import FULL, SLIDING, Settings, layer_numbers, llama, take_count


def _take_settings(keys: dict[str, Any]) -> Settings:
    window, types = keys.pop("sliding_window", 4096), keys.pop("layer_types", None)
    if not (keys.pop("use_sliding_window", False) and window):
        return {"layer_types": types}
    full_layers = take_count(keys, "max_window_layers", 28, at_least=0)
    types = types or [SLIDING if layer > full_layers else FULL for layer in layer_numbers(keys)]
    return {"sliding_window": window, "layer_types": types}


def _exported_keys(settings: Settings) -> dict[str, Any]:
    if not settings["sliding_window"]:
        return {"hidden_act": "silu"}
    return {
        "hidden_act": "silu",
        "use_sliding_window": True,
        "sliding_window": settings["sliding_window"],
        "layer_types": settings["layer_types"],
        # For programs that are older than layer_types.
        "max_window_layers": [*settings["layer_types"], SLIDING].index(SLIDING),
    }


FAMILY = replace(
    llama.FAMILY,
    name="qwen2",
    fixed_args=(),
    stored_as={"architecture": "llama", "qkv_bias": True},
    class_name="Qwen2ForCausalLM",
    take_settings=_take_settings,
    exported_keys=_exported_keys,
)
