"""Reads the prompts to train and to evaluate on, with their records' other fields."""

import hashlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from quadriga.corpus.readers.chats import (
    ASSISTANT,
    Message,
    messages_chat,
    read_text_or_messages,
    template_variables,
    text_of,
)
from quadriga.corpus.readers.fields import required_name
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.readers.records import blame, read_records
from quadriga.corpus.tokenizers.base import Tokens
from quadriga.corpus.tokens.corpus import EVAL_SHARE
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.wire.errors import InputError, listed

DEFAULT_FIELD = "prompt"

_log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    place: str
    """Its file and line."""
    content: str | list[Message]
    fields: dict[str, Any]
    """The rest of its record."""

    @property
    def texts(self) -> list[str]:
        if isinstance(self.content, str):
            return [self.content]
        return [text_of(message.get("content")) for message in self.content]

    @property
    def begins_reply(self) -> bool:
        turns = [] if isinstance(self.content, str) else self.content
        return any(last["role"] == ASSISTANT for last in turns[-1:])


class Encoded(NamedTuple):
    prompt: Prompt
    tokens: Tokens


def read_prompts(paths: Sequence[str], field: str) -> list[Prompt]:
    prompts = []
    for record in read_records(find_inputs(paths).files):
        with record.blame():
            name = required_name(field, record.fields, "args.prompt_field")
            content = read_text_or_messages(record.fields[name], name)
            if isinstance(content, list):  # This adds any `system` field.
                content = messages_chat(content, name, record.fields).messages
        others = {
            key.strip(): value for key, value in record.fields.items() if key not in (name, "")
        }
        if field != DEFAULT_FIELD:  # A reward may ask for it by the name that the job gives.
            others[field] = record.fields[name]
        prompts.append(Prompt(record.place, content, others))
    if not prompts:
        raise InputError(f"{listed(paths)} has no records.")
    if begun := [prompt for prompt in prompts if prompt.begins_reply]:
        _log.warning(
            f"{begun[0].place}: this prompt ends with a turn of the assistant, which its "
            f"completions will continue. Such prompts are {len(begun):,} of {len(prompts):,}. If "
            "that turn is the answer, move it to a field of its own."
        )
    return prompts


def encode(prompts: Iterable[Prompt], encoder: TurnEncoder, vocabulary_size: int) -> list[Encoded]:
    encoded = []
    for prompt in prompts:
        with blame(prompt.place):
            is_text = isinstance(prompt.content, str)
            variables = {} if is_text else template_variables(prompt.fields)
            tokens = encoder.prompt(prompt.content, variables)
            if not (prompt.content and len(tokens)):
                raise InputError("the prompt is empty. Write one, or remove the record.")
            if tokens.max() >= vocabulary_size:
                raise InputError(
                    f"the prompt has the token {tokens.max()}, which is outside the model's "
                    f"vocabulary of {vocabulary_size:,}. Use the model's own tokenizer."
                )
        encoded.append(Encoded(prompt, tokens))
    return encoded


def fitting(prompts: Sequence[Encoded], context: int, max_new_tokens: int) -> list[Encoded]:
    """Leaves out, and counts, the prompts after which the context cannot hold a completion."""
    most = context - max_new_tokens
    kept = [item for item in prompts if len(item.tokens) <= most]
    if len(kept) == len(prompts):
        return kept
    first = next(item for item in prompts if len(item.tokens) > most)
    problem = (
        f"{first.prompt.place}: this prompt of {len(first.tokens):,} tokens leaves no room for "
        f"{max_new_tokens:,} new ones in a context of {context:,}"
    )
    fix = "Lower args.max_new_tokens, or raise args.context."
    if not kept:
        raise InputError(f"{problem}, and neither does any other. {fix}")
    count = f"{len(prompts) - len(kept):,} of {len(prompts):,}"
    _log.warning(f"{problem}. Such prompts, {count}, are left out. {fix}")
    return kept


def hold_out(prompts: Sequence[Encoded], most: int) -> tuple[list[Encoded], list[Encoded]]:
    """Splits off up to a tenth for evaluation. No copy of a held-out prompt stays in training.

    They are picked by their digests, since a file may be sorted by difficulty.
    """
    digests = [hashlib.sha256(item.tokens.tobytes()).digest() for item in prompts]
    distinct = dict(zip(digests, prompts, strict=True))
    count = min(most, int(len(distinct) * EVAL_SHARE))
    held = {digest: distinct[digest] for digest in sorted(distinct)[:count]}
    kept = [item for item, digest in zip(prompts, digests, strict=True) if digest not in held]
    return kept, list(held.values())


def fingerprint(prompts: Iterable[Encoded]) -> str:
    digest = hashlib.sha256()
    for prompt, tokens in prompts:
        record = [tokens.tolist(), prompt.fields]
        digest.update(json.dumps(record, sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]
