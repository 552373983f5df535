"""Reads records of preferences: a prompt, the answer that was chosen and the one rejected."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from quadriga.corpus.readers.chats import ASSISTANT, read_text_or_messages, template_variables
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.readers.records import blame, read_records
from quadriga.corpus.tokenizers.chat_template import Message
from quadriga.wire.errors import InputError

Content = str | list[Message]


class PairFields(NamedTuple):
    prompt: str | None
    """None takes "prompt" from the records that have it."""
    chosen: str
    rejected: str


class Pair(NamedTuple):
    prompt: Content | None
    """None if it is the text that both answers begin with."""
    chosen: Content
    rejected: Content
    variables: Mapping[str, Any]


def read_pairs(patterns: Sequence[str], names: PairFields) -> Iterator[tuple[str, Pair]]:
    """Yields each pair after its place in the files."""
    for record in read_records(find_inputs(patterns).files):
        with blame(record.place):
            pair = pair_of(record.fields, names)
        yield record.place, pair


def texts_of(pair: Pair) -> list[str]:
    return [part for part in pair[:3] if isinstance(part, str)]


def pair_of(fields: Mapping[str, Any], names: PairFields) -> Pair:
    known = {name.strip().casefold(): value for name, value in fields.items()} | dict(fields)

    def content(name: str, role: str) -> Content:
        if name not in known and name.casefold() not in known:
            raise InputError(
                f"the fields are {reprlib.repr(list(fields))}, with no {name!r}. Name the field "
                f"to read with args.{role}_field."
            )
        value = known.get(name, known.get(name.casefold()))
        if not isinstance(value, str | list | dict | None):
            raise InputError(f"{name} is {value!r}. Make it a text, or a list of messages.")
        return read_text_or_messages("" if value is None else value, name)

    chosen, rejected = content(names.chosen, "chosen"), content(names.rejected, "rejected")
    has_prompt = names.prompt or known.get("prompt") is not None
    prompt = content(names.prompt or "prompt", "prompt") if has_prompt else None
    variables = template_variables(fields)
    if not chosen or not rejected:
        return Pair(prompt, chosen, rejected, variables)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt is None and chosen[0] != rejected[0]:
            raise _no_prompt(names)
        return Pair(prompt, chosen, rejected, variables)
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise InputError(
            f"one of {names.chosen} and {names.rejected} is a text, and the other a list of "
            "messages. Give both the same form."
        )
    if prompt is None or _repeats(prompt, chosen):
        pairs = enumerate(zip(chosen, rejected, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(chosen), len(rejected)) - 1)
        if not shared:
            raise _no_prompt(names)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    return Pair(prompt, chosen, rejected, variables)


def _repeats(prompt: Content, answer: list[Message]) -> bool:
    """Many data sets have the whole chat in each answer, and its prompt once more beside them."""
    if isinstance(prompt, str) or not prompt:
        return bool(answer[0]["role"] != ASSISTANT)
    return answer[: len(prompt)] == prompt


def _no_prompt(names: PairFields) -> InputError:
    return InputError(
        f"{names.chosen} and {names.rejected} do not begin with the same prompt. Make them, or "
        "give the prompt a field of its own, named prompt or by args.prompt_field."
    )
