"""Reads and writes config.json. What differs between families comes from `lm/families`."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from quadriga.lm.families import SLIDING, Family, all_families
from quadriga.lm.model.config import TransformerConfig
from quadriga.wire.errors import InputError, one_of
from quadriga.wire.jobs import schema

FILE = "config.json"

_REQUIRED = ("vocabulary_size", "layers", "heads", "width", "max_positions")
_LONGEST_DEFAULT_CONTEXT = 1024

_FIRST_CONTEXT = "original_max_position_embeddings"
_ROPE_KEYS = {
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _FIRST_CONTEXT), ()),
    "longrope": (("short_factor", "long_factor", _FIRST_CONTEXT), ("factor", "attention_factor")),
    "yarn": (("factor", _FIRST_CONTEXT), ("attention_factor", "beta_fast", "beta_slow")),
}
"""The keys that each scaling of rotary positions needs, and those that it may have."""

_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", *_ROPE_KEYS),
    "truncate": (True,),
}
"""These hold for every family. A key that nothing here or in the family knows must be off."""

GENERATION_KEYS = re.compile(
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
    r"|cache_implementation|num_beams|num_beam_groups|num_return_sequences|length_penalty|typical_p"
    rf"|{GENERATION_KEYS.pattern}"
)


def read_settings(settings: Mapping[str, Any], origin: str) -> TransformerConfig:
    """Refuses, by name, whatever would make `transformers` compute something else."""
    importable = {family.model_type: family for family in all_families() if not family.exported_as}
    rest = dict(settings)
    if (model_type := rest.pop("model_type", None)) not in tuple(importable):
        _refuse(origin, "model_type", model_type, f"Use a model of the type {one_of(importable)}.")
    family = importable[model_type]
    with _building(origin):
        found = dict(family.take_settings(rest))
    for ours, theirs in family.setting_keys.items():  # A null does not stand for the default.
        found[ours] = rest.pop(theirs, family.defaults.get(ours))
    if missing := [family.setting_keys[ours] for ours in _REQUIRED if found[ours] is None]:
        raise InputError(f"{origin}: {FILE} lacks {one_of(missing)}. Save the model again.")
    if family.features.rotary_positions:
        found |= _take_rotary_settings(rest, family, found["max_positions"], origin)
        if "layer_types" in rest and not found.get("sliding_window"):
            found["layer_types"] = rest.pop("layer_types")
    ignored = [*family.ignored_keys, *filter(_WITHOUT_EFFECT.fullmatch, rest)]
    rest = {key: value for key, value in rest.items() if key not in ignored}
    refuse_unsupported(rest, {**_SUPPORTED_VALUES, **family.supported_values}, origin)
    with _building(origin):
        config = schema.read(TransformerConfig, {**family.identity, **found, "context": 1})
        _check_lengths(config)
    if SLIDING in config.layer_types and not found.get("sliding_window"):
        advice = "Use a model whose layers are all full_attention, or whose sliding_window is on."
        _refuse(origin, "layer_types", config.layer_types, advice)
    plain = dataclasses.replace(config, layer_types=(), no_rope_layers=())
    config = plain if plain.layer_kinds() == config.layer_kinds() else config
    longest = config.max_positions
    if (scaling := config.rope_scaling) and scaling.rope_type == "yarn" and scaling.factor:
        # Qwen's users add YaRN to a config.json, and leave max_position_embeddings as it was.
        longest = max(longest, int(scaling.factor * scaling.original_max_position_embeddings))
    context = min(longest, _LONGEST_DEFAULT_CONTEXT)
    return dataclasses.replace(config, max_positions=longest, context=context)


def write_settings(config: TransformerConfig) -> dict[str, Any]:
    """Uses the keys of `transformers` 4, which version 5 and other programs read too."""
    family = config.family
    model_type = family.exported_as or family.model_type
    sizes = {theirs: getattr(config, ours) for ours, theirs in family.setting_keys.items()}
    settings = {"architectures": [family.class_name], "model_type": model_type, **sizes}
    if family.features.rotary_positions:
        settings["rope_theta"] = config.rope_theta
    if config.rope_scaling:
        settings["rope_scaling"] = {key: x for key, x in vars(config.rope_scaling).items() if x}
    spelt_out = {
        "rope_scaling": settings.get("rope_scaling"),
        "layer_types": config.all_layer_types,
        "no_rope_layers": config.rotated_layers,
    }
    return settings | family.exported_keys(vars(config) | spelt_out)


@contextlib.contextmanager
def _building(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"{origin}: {FILE} describes no model that can be built. {error}"
        ) from None


def _take_rotary_settings(
    rest: dict[str, Any], family: Family, max_positions: int, origin: str
) -> dict[str, Any]:
    # `transformers` 4 has rope_theta and rope_scaling, and 5 has both in rope_parameters.
    older, newer = rest.pop("rope_scaling", None), rest.pop("rope_parameters", None)
    name = "rope_scaling" if older else "rope_parameters"
    if not isinstance(rope := older or newer or {}, dict):
        _refuse(origin, name, rope, "Use a mapping.")
    rope = dict(rope)
    rope_type = rope.setdefault("rope_type", rope.pop("type", "default"))  # The newer name wins.
    theta = rope.pop("rope_theta", rest.pop("rope_theta", family.defaults.get("rope_theta")))
    needed, optional = _ROPE_KEYS.get(str(rope_type), ((), ()))
    defaults = {_FIRST_CONTEXT: max_positions}
    scaling = {key: rope.pop(key, defaults.get(key)) for key in (*needed, *optional)}
    refuse_unsupported(rope, {**_SUPPORTED_VALUES, **family.supported_values}, origin, f"{name}.")
    if missing := [f"{name}.{key}" for key in needed if not scaling[key]]:
        raise InputError(f"{origin}: {FILE} lacks {one_of(missing)}, which {rope_type} needs.")
    return {
        "rope_theta": theta,
        "rope_scaling": scaling | {"rope_type": rope_type} if scaling else None,
    }


def _check_lengths(config: TransformerConfig) -> None:
    for key in ("layer_types", "no_rope_layers"):
        if len(values := getattr(config, key)) not in (0, config.layers):
            raise InputError(f"{key} has {len(values)} values for {config.layers} layers.")
    pairs, is_odd = divmod(config.rotary_size, 2)
    if config.features.rotary_positions and (is_odd or not 0 < 2 * pairs <= config.head_size):
        raise InputError(
            f"partial_rotary_factor rotates {config.rotary_size} of a head's {config.head_size} "
            "channels. It must be an even number of them."
        )
    for key in ("short_factor", "long_factor"):
        if len(values := getattr(config.rope_scaling, key, ())) not in (0, pairs):
            raise InputError(f"{key} has {len(values)} values for {pairs} pairs of channels.")


def refuse_unsupported(
    settings: Mapping[str, Any],
    supported: Mapping[str, Any],
    origin: str,
    prefix: str = "",
    file: str = FILE,
) -> None:
    for key, value in sorted(settings.items(), key=lambda item: item[0] not in supported):
        if key in supported and value not in supported[key]:
            advice = f"Use a model with {one_of(map(json.dumps, supported[key]))}."
            _refuse(origin, prefix + key, value, advice, file)
        if key not in supported and value:
            advice = "Use a model without it or, if it changes no logit, remove it from a copy."
            _refuse(origin, prefix + key, value, advice, file)


def _refuse(origin: str, key: str, value: object, advice: str, file: str = FILE) -> NoReturn:
    raise InputError(
        f"{origin}: {file} sets {key} to {json.dumps(value)}, which is not supported. {advice}"
    )
