"""Phi-3: a Llama with one matrix for queries, keys and values, and one for its gate and up."""

from dataclasses import replace
from typing import Any

from quadriga.lm.families import Features, Settings, llama, take_count

_FIRST_CONTEXT = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"


def _take_settings(keys: dict[str, Any]) -> Settings:
    first_context, share = take_count(keys, _FIRST_CONTEXT, 4096), keys.pop(_SHARE, None)
    name = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    if isinstance(keys.get(name), dict):
        rope = keys[name] = dict(keys[name])
        share = rope.pop(_SHARE, share)
        # The first releases called LongRoPE by these other names.
        if rope.get("rope_type", rope.get("type")) in ("longrope", "su", "yarn"):
            rope |= {"rope_type": "longrope", _FIRST_CONTEXT: first_context}
    return {_SHARE: share}


def _exported_keys(settings: Settings) -> dict[str, Any]:
    keys = {"hidden_act": "silu", "pad_token_id": None, _SHARE: settings[_SHARE]}
    if scaling := dict(settings["rope_scaling"] or {}):
        # `transformers` 4 takes nothing here but `type` and the two lists of factors.
        keys["rope_scaling"] = scaling
        scaling["type"] = scaling.pop("rope_type")
    return keys | {_FIRST_CONTEXT: scaling.pop(_FIRST_CONTEXT, settings["max_positions"])}


FAMILY = replace(
    llama.FAMILY,
    name="phi3",
    features=Features(fused_qkv=True, fused_gate_up=True),
    fixed_args=(),
    class_name="Phi3ForCausalLM",
    setting_keys={**llama.FAMILY.setting_keys, "sliding_window": "sliding_window"},
    defaults={},
    take_settings=_take_settings,
    supported_values={
        **llama.FAMILY.supported_values,
        "rope_type": ("default", "longrope"),
        "full_attn_mod": (1,),
        "interpolate_factor": (1,),
    },
    # auto_map names a copy of the model's code, from before `transformers` had it.
    ignored_keys=(*llama.FAMILY.ignored_keys, "auto_map"),
    exported_keys=_exported_keys,
    module_names={
        **llama.FAMILY.module_names,
        "attention/qkv": "self_attn.qkv_proj",
        "mlp/gate_up": "mlp.gate_up_proj",
    },
)
