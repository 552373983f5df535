"""The text model within a Gemma 3 that also sees images, as those from 4B up do."""

import re
from dataclasses import replace
from typing import Any

from quadriga.lm.families import HEAD, Settings, gemma3
from quadriga.wire.errors import InputError

_BODY = "model.language_model."
_IMAGE_TOKENS = ("boi_token_index", "eoi_token_index", "image_token_index")
_VISION_KEYS = ("vision_config", "mm_tokens_per_image", *_IMAGE_TOKENS)
_VISION_MODULES = r"(model\.)?(vision_tower|multi_modal_projector)\..*"


def _take_settings(keys: dict[str, Any]) -> Settings:
    """Lifts the keys of text_config to the top, where any that are unsupported are refused too."""
    text = keys.pop("text_config", None)
    if not isinstance(text, dict) or text.get("model_type", "gemma3_text") != "gemma3_text":
        raise InputError("text_config must be a mapping with the model_type gemma3_text.")
    is_tied = keys.get("tie_word_embeddings", True)
    keys |= text | {"tie_word_embeddings": bool(is_tied)}
    keys.pop("model_type", None)
    return gemma3.FAMILY.take_settings(keys)


def _current_name(name: str) -> str:
    """The published files have the names of `transformers` 4.50."""
    if name == f"language_model.{HEAD}":
        return HEAD
    return re.sub(r"^language_model\.(model\.)?", _BODY, name)


FAMILY = replace(
    gemma3.FAMILY,
    renamed_type=None,
    stored_as={"architecture": "gemma3", "multimodal": True},
    take_settings=_take_settings,
    ignored_keys=(*gemma3.FAMILY.ignored_keys, *_VISION_KEYS),
    body_prefix=_BODY,
    current_name=_current_name,
    unused_modules=_VISION_MODULES,
)
