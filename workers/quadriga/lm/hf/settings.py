"""A model's config.json, read into a Config and written from one."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from quadriga.lm.model.config import Config, RopeScaling
from quadriga.wire.errors import InputError, one_of
from quadriga.wire.jobs import schema

FILE = "config.json"

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_GPT2_NAMES = {
    "vocabulary_size": "vocab_size",
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
    "max_positions": "n_positions",
    "mlp_width": "n_inner",
    "norm_epsilon": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}
_LLAMA_NAMES = {
    "vocabulary_size": "vocab_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "width": "hidden_size",
    "max_positions": "max_position_embeddings",
    "mlp_width": "intermediate_size",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "norm_epsilon": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
_REQUIRED = ("vocabulary_size", "layers", "heads", "width", "max_positions")
_LONGEST_DEFAULT_CONTEXT = 1024

_ONLY: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "llama3"),
    "scale_attn_weights": (True,),
}
"""The values that the model computes. Any other unknown setting must be off, false or null."""

OF_GENERATING = re.compile(
    r".*_token_id|task_specific_params|do_sample|max_length|temperature|top_k|top_p"
    r"|repetition_penalty"
)
"""The settings that change no logit, and that an export passes on."""

# Bookkeeping, heads that are not loaded, and how the model was trained or is sampled from.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_version|.*_pdrop|summary_.*|output_.*|unsloth_.*|(torch_)?dtype"
    r"|architectures|attention_dropout|initializer_range|use_cache|return_dict|pretraining_tp"
    r"|id2label|label2id|n_ctx|transformers\.js_config|is_llama_config"
    r"|gradient_checkpointing|reorder_and_upcast_attn|max_window_layers|is_decoder"
    rf"|{OF_GENERATING.pattern}"
)


def read_settings(settings: Mapping[str, Any], origin: str) -> Config:
    """Refuses, by name, whatever would make `transformers` compute something else."""
    rest = {key: value for key, value in settings.items() if not _WITHOUT_EFFECT.fullmatch(key)}
    family = rest.pop("model_type", None)
    if family not in tuple(_CLASSES):
        _refuse(origin, "model_type", family, f"Use a model of the type {one_of(_CLASSES)}.")
    names = _GPT2_NAMES if family == "gpt2" else _LLAMA_NAMES
    found = {ours: rest.pop(theirs, None) for ours, theirs in names.items()}
    if missing := [names[ours] for ours in _REQUIRED if found[ours] is None]:
        raise InputError(f"{origin}: {FILE} lacks {one_of(missing)}. Save the model again.")
    fields = {"architecture": "gpt2"} if family == "gpt2" else _take_llama(rest, family, origin)
    _refuse_unsupported(rest, origin)
    fields |= {ours: value for ours, value in found.items() if value is not None}
    try:
        config = schema.read(Config, fields | {"context": 1})
    except InputError as error:
        raise InputError(
            f"{origin}: {FILE} describes no model that can be built. {error}"
        ) from None
    return dataclasses.replace(config, context=min(config.max_positions, _LONGEST_DEFAULT_CONTEXT))


def write_settings(config: Config) -> dict[str, Any]:
    """In the spelling of `transformers` 4, which 5 and other programs read too."""
    if config.is_gpt2:
        family, names = "gpt2", _GPT2_NAMES
        own = {"activation_function": "gelu_new", "attn_pdrop": 0.0}
        own |= {"embd_pdrop": config.dropout, "resid_pdrop": config.dropout}
    else:
        is_qwen3 = config.qk_norm or not config.is_llama
        family = "qwen3" if is_qwen3 else "qwen2" if config.qkv_bias else "llama"
        names = _LLAMA_NAMES
        own = {"hidden_act": "silu" if config.is_llama else "relu", "rope_theta": config.rope_theta}
        if config.rope_scaling:
            own["rope_scaling"] = {"rope_type": "llama3", **vars(config.rope_scaling)}
    sizes = {theirs: getattr(config, ours) for ours, theirs in names.items()}
    return {"architectures": [_CLASSES[family]], "model_type": family, **sizes, **own}


def _take_llama(rest: dict[str, Any], family: str, origin: str) -> dict[str, Any]:
    """Takes the settings that only these families have out of `rest`, and adds their defaults."""
    if family != "llama":
        rest.pop("sliding_window", None)  # It counts only with use_sliding_window.
    if set(rest.get("layer_types") or ()) == {"full_attention"}:
        del rest["layer_types"]
    # `transformers` 4 has rope_theta and rope_scaling, and 5 has both in rope_parameters.
    older, newer = rest.pop("rope_scaling", None), rest.pop("rope_parameters", None)
    if not isinstance(rope := older or newer or {}, dict):
        _refuse(origin, "rope_scaling" if older else "rope_parameters", rope, "Use a mapping.")
    rope = {"rope_type" if key == "type" else key: value for key, value in rope.items()}
    theta = rope.pop("rope_theta", rest.pop("rope_theta", None))
    scaling = None
    if rope.get("rope_type") == "llama3":
        scaling = {
            field.name: rope.pop(field.name, None) for field in dataclasses.fields(RopeScaling)
        }
    _refuse_unsupported(rope, origin, "rope_scaling." if older else "rope_parameters.")
    return {
        "architecture": "llama",
        "norm_epsilon": 1e-6,
        "head_size": 128 if family == "qwen3" else None,
        "rope_theta": theta,
        "rope_scaling": scaling,
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
    }


def _refuse_unsupported(settings: Mapping[str, Any], origin: str, prefix: str = "") -> None:
    for key in sorted(settings, key=lambda key: key not in _ONLY):
        value = settings[key]
        if key in _ONLY and value not in _ONLY[key]:
            advice = f"Use a model with {one_of(map(json.dumps, _ONLY[key]))}."
            _refuse(origin, prefix + key, value, advice)
        if key not in _ONLY and value:
            advice = "Use a model without it or, if it changes no logit, remove it from a copy."
            _refuse(origin, prefix + key, value, advice)


def _refuse(origin: str, key: str, value: object, advice: str) -> NoReturn:
    raise InputError(
        f"{origin}: {FILE} sets {key} to {json.dumps(value)}, which is not supported. {advice}"
    )
