"""Mistral: a Llama that may have a sliding window, on all of its layers or on some."""

from dataclasses import replace
from typing import Any

from quadriga.lm.families import FULL, Settings, llama


def _exported_keys(settings: Settings) -> dict[str, Any]:
    # With layer_types, `transformers` takes a Mistral for a Ministral.
    is_mixed = settings["sliding_window"] and FULL in settings["layer_types"]
    return {"hidden_act": "silu"} | ({"layer_types": settings["layer_types"]} if is_mixed else {})


FAMILY = replace(
    llama.FAMILY,
    name="mistral",
    fixed_args=(),
    class_name="MistralForCausalLM",
    setting_keys={**llama.FAMILY.setting_keys, "sliding_window": "sliding_window"},
    defaults={**llama.FAMILY.defaults, "kv_heads": 8, "sliding_window": 4096},
    take_settings=lambda keys: {"layer_types": keys.pop("layer_types", None)},
    exported_keys=_exported_keys,
)
