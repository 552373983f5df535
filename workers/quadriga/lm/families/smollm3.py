"""SmolLM3: a Llama with tied embeddings, whose every fourth layer has no rotary positions."""

from dataclasses import replace
from typing import Any

from quadriga.lm.families import FULL, SLIDING, Features, Settings, layer_numbers, llama, take_count


def _take_settings(keys: dict[str, Any]) -> Settings:
    interval = take_count(keys, "no_rope_layer_interval", 4)
    layers = layer_numbers(keys)
    ropes = keys.pop("no_rope_layers", None) or [int(layer % interval > 0) for layer in layers]
    window, types = keys.pop("sliding_window", None), keys.pop("layer_types", None)
    if not keys.pop("use_sliding_window", False):
        window = None
    if window and not types and isinstance(ropes, list):
        types = [FULL if has_rope else SLIDING for has_rope in ropes]
    return {"no_rope_layers": ropes, "sliding_window": window, "layer_types": types}


def _exported_keys(settings: Settings) -> dict[str, Any]:
    return {
        "hidden_act": "silu",
        "pad_token_id": None,
        "use_sliding_window": bool(settings["sliding_window"]),
        **{key: settings[key] for key in ("no_rope_layers", "sliding_window", "layer_types")},
    }


FAMILY = replace(
    llama.FAMILY,
    name="smollm3",
    features=Features(
        no_rope_layers=(1, 1, 1, 0), layer_types=(FULL, FULL, FULL, SLIDING), ties_embeddings=True
    ),
    fixed_args=(),
    class_name="SmolLM3ForCausalLM",
    defaults={**llama.FAMILY.defaults, "kv_heads": 4, "rope_theta": 2e6},
    take_settings=_take_settings,
    exported_keys=_exported_keys,
)
