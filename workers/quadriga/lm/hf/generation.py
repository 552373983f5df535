"""Carries a model's generation settings and special token ids from import to export."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.corpus.tokenizers.hugging_face import HfTokenizer, listed_ids
from quadriga.lm.hf import settings
from quadriga.lm.hf.files import read_json
from quadriga.lm.model.config import TransformerConfig
from quadriga.wire.errors import InputError

FILE = "generation_config.json"

_STOPS = "eos_token_id"
_TOKEN_IDS = re.compile(r".*_token_id|(begin_)?suppress_tokens")
_SHAPE = ("model_type", "vocab_size", "hidden_size", "n_embd", "num_hidden_layers", "n_layer")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Generation:
    config: dict[str, Any]
    """The part of config.json that concerns generating."""

    generation_config: dict[str, Any] | None = None
    """All of generation_config.json, which `transformers` prefers if it exists."""

    unrecorded: tuple[str, dict[str, Any]] | None = None
    """If a checkpoint lacks that file: the model that may have one, and its config.json."""

    @property
    def stop_tokens(self) -> list[int]:
        preferred = listed_ids((self.generation_config or {}).get(_STOPS))
        return preferred or listed_ids(self.config.get(_STOPS))

    def to_metadata(self) -> dict[str, Any]:
        return {"config": self.config, "generation_config": self.generation_config}


def from_scratch(tokenizer: Tokenizer) -> Generation:
    end = tokenizer.end_of_text
    return Generation({"bos_token_id": next(iter(tokenizer.prefix), end), _STOPS: end})


def pretrained_generation(model: str) -> Generation:
    config = read_json(model, settings.FILE) or {}
    return Generation(_generation_keys(config), read_json(model, FILE))


def fine_tuned(model: str, tokenizer: Tokenizer, has_own_tokenizer: bool) -> Generation:
    """Gives the published settings, with token ids that have their meaning in `tokenizer`."""
    published = pretrained_generation(model)
    if has_own_tokenizer or _keeps_meaning(published.stop_tokens, model, tokenizer):
        return published
    # In this other tokenizer, the published ids stand for ordinary text.
    own, file = from_scratch(tokenizer).config, published.generation_config
    return Generation(_without_ids(published.config) | own, file and _without_ids(file) | own)


def recorded_generation(
    metadata: Mapping[str, Any], config: TransformerConfig, tokenizer: Tokenizer
) -> Generation:
    if "generation" in metadata:
        return Generation(**metadata["generation"])
    # Checkpoints of 0.1.0 have only the config.json that lay beside the tokenizer.
    beside = tokenizer.settings(settings.FILE) if isinstance(tokenizer, HfTokenizer) else {}
    own = settings.write_settings(config)
    if any(beside.get(key) != own[key] for key in _SHAPE if key in own):
        return from_scratch(tokenizer)
    generation = with_stops(Generation(_generation_keys(beside)), tokenizer.end_of_text)
    return dataclasses.replace(generation, unrecorded=(tokenizer.name, beside))


def completed(generation: Generation) -> Generation:
    """Adds the generation_config.json that a checkpoint did not record, if it is within reach."""
    if generation.unrecorded is None:
        return generation
    model, recorded = generation.unrecorded
    try:
        if read_json(model, settings.FILE) != recorded:
            raise InputError(f"{model} has another {settings.FILE} than the job saw.")
        file = read_json(model, FILE)
    except InputError as error:
        _log.warning(
            f"The export lacks the {FILE} of {model}, which this checkpoint did not record. If "
            f"the model has one, copy it into the export. {error}"
        )
        return generation
    if file is None:
        return generation
    trained = [id_ for id_ in generation.stop_tokens if id_ not in listed_ids(recorded.get(_STOPS))]
    return with_stops(Generation(generation.config, file), trained)


def _keeps_meaning(stops: list[int], model: str, tokenizer: Tokenizer) -> bool:
    """Tells whether the stop ids, which may be ordinary tokens, mean the same in `tokenizer`."""
    if tokenizer.special_ids.issuperset(stops):
        return True
    try:
        return load_tokenizer(model).vocabulary.items() <= tokenizer.vocabulary.items()
    except InputError:  # A job may name a tokenizer because the model has none.
        return False


def with_stops(generation: Generation, ids: int | Sequence[int] | None) -> Generation:
    stops = generation.stop_tokens
    if not (new := [id_ for id_ in listed_ids(ids) if id_ not in stops]):
        return generation
    published = generation.generation_config
    file = generation.config if published is None else published
    return Generation(generation.config, file | {_STOPS: [*stops, *new]})


def _generation_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if settings.GENERATION_KEYS.fullmatch(key)}


def _without_ids(content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if not _TOKEN_IDS.fullmatch(key)}
