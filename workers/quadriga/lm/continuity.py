"""Decides whether a language model's job may resume or start from a checkpoint."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokenizers.choice import tokenizer_from_metadata
from quadriga.corpus.tokenizers.hugging_face import HfTokenizer
from quadriga.corpus.tokens.corpus import Corpus
from quadriga.corpus.tokens.encoding import TOKENIZING_VERSION
from quadriga.corpus.tokens.packing import PACKING_VERSION, RecordRows
from quadriga.lm.data import Datasets
from quadriga.lm.hf.base import Base
from quadriga.lm.model.config import TransformerConfig
from quadriga.train import Mixture
from quadriga.wire.errors import InputError

_LAYOUT_SETTINGS = ("architecture", "heads", "kv_heads", "head_size")
"""With another value, arrays of the same shapes may fit and yet compute nonsense."""


def check_metadata(
    config: TransformerConfig, tokenizer: Tokenizer, base: Base | None, metadata: Mapping[str, Any]
) -> None:
    """Refuses a checkpoint whose weights would mean something else in this model."""
    if "lm" not in metadata:
        return
    theirs = tokenizer_from_metadata(metadata)
    if conflict := theirs.first_conflict(tokenizer):
        id_, was, now = conflict
        raise InputError(
            f"The checkpoint was trained with another tokenizer: id {id_} was {was!r} in "
            f"{theirs.name}, and is {now!r} in this job's {tokenizer.name}. Give args.tokenizer "
            "the checkpoint's own, which `quadriga export` writes into a folder."
        )
    if (size := metadata["lm"]["vocabulary_size"]) != config.vocabulary_size:
        raise InputError(
            f"The checkpoint's model has a vocabulary of {size:,}, and this job's has "
            f"{config.vocabulary_size:,}. Give args.tokenizer the checkpoint's own, which "
            "`quadriga export` writes into a folder."
        )
    for name in _LAYOUT_SETTINGS:
        if (was := metadata["lm"][name]) != (now := getattr(config, name)):
            raise InputError(
                f"The checkpoint was trained with args.{name} {was!r}, and this job has {now!r}. "
                f"Set it to {was!r}."
            )
    if base or "base" in metadata:
        _check_adapters(config, base, metadata)


def _check_adapters(
    config: TransformerConfig, base: Base | None, metadata: Mapping[str, Any]
) -> None:
    if not (base and config.lora and "base" in metadata):
        which = "This job has args.lora, and the checkpoint's had none"
        raise InputError(
            f"{which if base else 'The checkpoint holds only LoRA adapters'}. To go on from its "
            "model, `quadriga export` it, and name that folder as args.pretrained in a new job."
        )
    base.check_is(Base(**metadata["base"]), "args.pretrained")
    for name in ("rank", "alpha"):
        if (was := metadata["lm"]["lora"][name]) != (now := getattr(config.lora, name)):
            raise InputError(
                f"The checkpoint was trained with args.lora.{name} {was:g}, and this job has "
                f"{now:g}. Set it to {was:g}."
            )
    lora = dataclasses.replace(config.lora, targets=tuple(metadata["lm"]["lora"]["targets"]))
    if dataclasses.replace(config, lora=lora).adapted_layers != config.adapted_layers:
        was, now = (f"[{', '.join(each.targets)}]" for each in (lora, config.lora))
        raise InputError(
            f"The checkpoint was trained with args.lora.targets {was}, and this job has {now}. "
            f"Set it to {was}."
        )


def outgrown_tokenizer(tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> Tokenizer | None:
    """Returns the checkpoint's tokenizer, if 0.1.0 left out tokens that its folder adds.

    The model has no rows for those tokens, so it can only go on without them.
    """
    theirs = tokenizer_from_metadata(metadata) if "tokenizer" in metadata else None
    if not isinstance(theirs, HfTokenizer) or theirs.origin != "0.1.0":
        return None
    return theirs if theirs.vocabulary.items() < tokenizer.vocabulary.items() else None


def data_change(datasets: Datasets, fingerprint: str, metadata: Mapping[str, Any]) -> str:
    """Says how the training data differs from a checkpoint's, or returns "" if it does not."""

    def change_in(corpus: Corpus, rows: object, was: str) -> str:
        in_tokens = _change_in_tokens(corpus, datasets.has_eval_data, was, metadata)
        return ", and ".join(filter(None, (in_tokens, _change_in_packing(rows, metadata))))

    if not isinstance(datasets.train, Mixture) or "lm" not in metadata:
        return change_in(datasets.corpus, datasets.train, fingerprint)
    # Other sources than these would have shown already, as other shares.
    for name, was in json.loads(fingerprint).items():
        if change := change_in(datasets.sources[name], datasets.train.sources[name], was):
            return f"in its source {name!r}, {change}"
    return ""


def _change_in_packing(rows: object, metadata: Mapping[str, Any]) -> str:
    is_older = "lm" in metadata and metadata.get("packing_version", 1) < PACKING_VERSION
    if not (is_older and isinstance(rows, RecordRows) and rows.has_shared_rows):
        return ""
    return (
        "its records are packed anew, into fuller rows, so only the version of Quadriga that "
        "saved it can go on in the old order"
    )


def _change_in_tokens(
    corpus: Corpus, has_eval_data: bool, fingerprint: str, metadata: Mapping[str, Any]
) -> str:
    if fingerprint == corpus.fingerprint:
        return ""
    if "lm" not in metadata:
        return "its tokens differ"
    theirs = tokenizer_from_metadata(metadata)
    if corpus.layout == "chats" and theirs.chat_templates != corpus.tokenizer.chat_templates:
        return "its chats are written out by another template"
    # A tokenizer with another digest is no change as long as it gives the same tokens.
    if fingerprint == corpus.fingerprint_with(theirs):
        return "its ids stand for other tokens" if theirs.first_conflict(corpus.tokenizer) else ""
    is_older = metadata.get("tokenizing_version", 1) < TOKENIZING_VERSION
    if is_older and (reasons := _changed_rules(corpus, has_eval_data)):
        return (
            "its tokens or rows differ, as they may even for the same files, because this version "
            f"of Quadriga, unlike the one that saved it, {'; '.join(reasons)}"
        )
    return "its tokens differ, or another part of them is held out"


def _changed_rules(corpus: Corpus, has_eval_data: bool) -> list[str]:
    """Lists the changes since version 1 of tokenizing that affect this corpus."""
    is_raw, is_hf = corpus.source == "files", isinstance(corpus.tokenizer, HfTokenizer)
    rules = {
        "holds out no part of the shards when a job has eval_data": (
            corpus.source == "shards" and has_eval_data
        ),
        "tokenizes a prompt and its completion so that they decode to the joined text": (
            is_raw and is_hf and corpus.layout == "answers"
        ),
        "adds no beginning or end token that a text spells out": is_raw and is_hf,
        "tokenizes as transformers' AutoTokenizer does, by all of a tokenizer's files": (
            is_raw and is_hf
        ),
        "leaves out a repeated CSV header that follows a byte order mark": (
            corpus.repeated_headers > 0
        ),
    }
    return [rule for rule, applies in rules.items() if applies]
