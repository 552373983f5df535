"""Gemma 3: five sliding layers to each full one, norms around attention and the MLP, and GeGLU."""

from dataclasses import replace
from typing import Any

from quadriga.lm.families import FULL, SLIDING, Features, Settings, layer_numbers, llama, take_count
from quadriga.wire.errors import InputError

_ACTIVATION = "gelu_pytorch_tanh"
_LOCAL_THETA = "rope_local_base_freq"


def _take_settings(keys: dict[str, Any]) -> Settings:
    """Leaves the full layers' rotary settings in `keys`, as if they were those of all layers."""
    period = take_count(keys, "sliding_window_pattern", 6)
    layers = layer_numbers(keys)
    types = keys.pop("layer_types", None) or [SLIDING if n % period else FULL for n in layers]
    older, by_type = keys.pop("rope_scaling", None) or {}, keys.pop("rope_parameters", None) or {}
    is_nested = isinstance(by_type, dict) and by_type.keys() <= {FULL, SLIDING}
    if not (is_nested and all(isinstance(rope or {}, dict) for rope in (older, *by_type.values()))):
        raise InputError(
            f"rope_scaling must be a mapping, and rope_parameters one for each of {FULL} and "
            f"{SLIDING}."
        )
    full = by_type.get(FULL) or {"rope_type": "default"}
    keys["rope_scaling" if older else "rope_parameters"] = full | older
    local = dict(by_type.get(SLIDING) or {})
    theta = local.pop("rope_theta", keys.pop(_LOCAL_THETA, None))
    keys |= {f"rope_parameters.{SLIDING}.{key}": value for key, value in local.items()}
    return {"layer_types": types, _LOCAL_THETA: theta}


def _exported_keys(settings: Settings) -> dict[str, Any]:
    types = settings["layer_types"]
    return {
        "hidden_activation": _ACTIVATION,
        "pad_token_id": None,
        "layer_types": types,
        # For programs that are older than layer_types.
        "sliding_window_pattern": [*types, FULL].index(FULL) + 1,
        _LOCAL_THETA: settings[_LOCAL_THETA],
    }


FAMILY = replace(
    llama.FAMILY,
    name="gemma3",
    renamed_type="gemma3_text",
    features=Features(
        layer_types=(SLIDING,) * 5 + (FULL,),
        sliding_window=1024,
        local_rope=True,
        zero_centred_norms=True,
        output_norms=True,
        scales_embedding=True,
        qk_norm_over="each head",
        activation="gelu",
        ties_embeddings=True,
    ),
    fixed_args=(),
    class_name="Gemma3ForCausalLM",
    setting_keys={
        **llama.FAMILY.setting_keys,
        "sliding_window": "sliding_window",
        "query_pre_attn_scalar": "query_pre_attn_scalar",
    },
    defaults={
        "vocabulary_size": 262_208,
        "heads": 8,
        "kv_heads": 4,
        "head_size": 256,
        "mlp_width": 9216,
        "max_positions": 131_072,
        "norm_epsilon": 1e-6,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
    },
    take_settings=_take_settings,
    supported_values={
        "hidden_activation": (_ACTIVATION, "gelu_new"),
        f"rope_parameters.{SLIDING}.rope_type": ("default",),
    },
    ignored_keys=("hidden_act",),
    exported_keys=_exported_keys,
    module_names={
        **llama.FAMILY.module_names,
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
)
