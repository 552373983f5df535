"""Reads records of preferences: a prompt, the answer that was chosen and the one rejected."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from quadriga.corpus.readers.chats import (
    ASSISTANT,
    is_written_out,
    messages_chat,
    read_text_or_messages,
    template_variables,
)
from quadriga.corpus.readers.fields import required_name
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.corpus.readers.records import blame, read_records
from quadriga.corpus.tokenizers.chat_template import Message
from quadriga.wire.errors import InputError

Content = str | list[Message]

_LIKELY_PROMPTS = ("question", "instruction", "input", "query")
_SHORTEST_REPEATED_PROMPT = 16
"""Both answers may begin with a prompt of fewer characters by chance."""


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

    def value_of(name: str, role: str) -> object:
        value = fields[required_name(name, fields, f"args.{role}_field")]
        return "" if value is None else value

    answers = value_of(names.chosen, "chosen"), value_of(names.rejected, "rejected")
    # One answer alone may be a text that only looks like messages.
    are_chats = all(map(is_written_out, answers))
    chosen, rejected = (
        read_text_or_messages(value, name, may_be_written_out=are_chats)
        for value, name in zip(answers, (names.chosen, names.rejected), strict=True)
    )
    prompt, field = None, names.prompt or "prompt"
    if names.prompt or known.get(field) is not None:
        prompt = read_text_or_messages(value_of(field, "prompt"), field)
    if prompt is None and isinstance(chosen, str) and not is_blank(chosen):
        _check_no_prompt_is_missed(known, chosen)
    if not (is_blank(chosen) or is_blank(rejected)):
        prompt, chosen, rejected = _split(prompt, chosen, rejected, names)
    if prompt and any(isinstance(part, list) for part in (prompt, chosen)):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = messages_chat(turns, "prompt", known).messages  # It adds any `system` field.
    return Pair(prompt, chosen, rejected, template_variables(fields))


def is_blank(answer: Content) -> bool:
    return not (answer.strip() if isinstance(answer, str) else answer)


def _check_no_prompt_is_missed(fields: Mapping[str, Any], answer: str) -> None:
    """Answers may begin alike, as with "The answer is", and yet not hold their prompt."""
    for name in _LIKELY_PROMPTS:
        if isinstance(text := fields.get(name), str) and text.strip() not in answer:
            raise InputError(
                f"it has no prompt, and its answers do not hold its {name}. If that is the "
                f"prompt, set args.prompt_field to {name}. If not, remove the field."
            )


def _split(
    prompt: Content | None, chosen: Content, rejected: Content, names: PairFields
) -> tuple[Content | None, Content, Content]:
    """Takes the prompt out of answers that begin with it."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt is None and chosen.lstrip()[:1] != rejected.lstrip()[:1]:
            raise _no_prompt(names)
        if isinstance(prompt, str) and (length := len(prompt)) >= _SHORTEST_REPEATED_PROMPT:
            is_repeated = chosen.startswith(prompt) and rejected.startswith(prompt)
            start = length if is_repeated else 0
            return prompt, chosen[start:], rejected[start:]
        return prompt, chosen, rejected
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise InputError(
            f"one of {names.chosen} and {names.rejected} is a text, and the other a list of "
            "messages. Give both the same form."
        )
    if prompt is not None and not _repeats(prompt, chosen):
        return prompt, chosen, rejected
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((i for i, (a, b) in pairs if a != b), min(len(chosen), len(rejected)) - 1)
    if not shared:
        raise _no_prompt(names)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _repeats(prompt: Content, answer: list[Message]) -> bool:
    """Many data sets have the whole chat in each answer, and its prompt once more beside them."""
    if isinstance(prompt, str) or not prompt:
        return bool(answer[0]["role"] != ASSISTANT)
    lacks_system_turn = answer[0]["role"] == "system" != prompt[0]["role"]
    return answer[lacks_system_turn:][: len(prompt)] == prompt


def _no_prompt(names: PairFields) -> InputError:
    return InputError(
        f"{names.chosen} and {names.rejected} do not begin with the same prompt. Make them, or "
        "give the prompt a field of its own, named prompt or by args.prompt_field."
    )
