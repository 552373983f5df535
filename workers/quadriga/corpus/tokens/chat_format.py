"""Writes a chat out by a model's template, and finds the text that the assistant is to learn.

Prefixes of a chat cannot tell where its turns lie, since a template may print earlier turns in
another way than the last, and a search can be fooled by what a message says. So a turn is what the
template's own loop printed for the message, less the header and whatever follows the end token.
"""

import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from quadriga.corpus.readers.chats import ASSISTANT, ROLES, Chat, text_of
from quadriga.corpus.tokenizers.base import DEFAULT_TEMPLATE, Tokenizer
from quadriga.corpus.tokenizers.chat_template import Message, Range, Rendering, render
from quadriga.wire.errors import InputError, one_of

_PIECE = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_REPLY = "Quite so"
_PROBE = [
    {"role": role, "content": content}
    for _ in range(2)
    for role, content in (("user", "Is it"), (ASSISTANT, _REPLY))
]
_ADVICE = "Name another template (in a job, args.chat_template)"


class _Habits(NamedTuple):
    """What a template does around a plain reply."""

    header: str
    end_tokens: tuple[int, ...]
    """The last turn's comes first, if earlier turns have another."""
    ends_in_space: bool
    """If so, white space is all that tells the end of a turn."""


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, has_tools: bool = False) -> None:
        templates = tokenizer.chat_templates
        name = "tool_use" if has_tools and "tool_use" in templates else DEFAULT_TEMPLATE
        if name not in templates:
            raise InputError(
                f"this is a chat, and the tokenizer {tokenizer.name} has no chat template. Give "
                "a .jinja file, or a model that has one, as args.chat_template in a job or as "
                "--chat-template."
            )
        self._tokenizer, self._template = tokenizer, templates[name]
        self._named_tokens = tokenizer.named_tokens()
        # A template for tool use may need some tools even to be probed.
        self._probe_variables: dict[str, Any] = {} if name == DEFAULT_TEMPLATE else {"tools": []}
        self._has_tags = bool(_GENERATION_TAG.search(self._template))

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The special tokens that end the assistant's turns."""
        return self._habits.end_tokens

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Ends with the header of a reply, or inside the last message if it is the assistant's."""
        if not messages:
            raise InputError("the prompt has no messages. Add one, or remove the record.")
        self._check_roles(messages)
        begun = text_of(messages[-1].get("content")).strip()
        if messages[-1]["role"] != ASSISTANT or not begun:
            return self._render(messages, variables, asks=True).text
        text = self._render(messages, variables).text
        if begun not in text:
            raise InputError("the chat template changes the reply that the prompt begins.")
        return text[: text.rindex(begun) + len(begun)]

    def mark(self, chat: Chat) -> tuple[str, list[Range]]:
        """Returns the chat's text, and the parts of it that are learned."""
        messages, variables, _ = chat
        self._check_roles(messages)
        learned = chat.learned
        rendering = self._with_turns(messages, variables, learned)
        text, header, ranges = rendering.text, self._header(chat), []
        for index in learned:
            begin, end = rendering.turns[index]
            self._check_tools(messages, index, rendering)
            turn = text[begin:end]
            begin += _header_size(turn, header) or _header_size(turn, self._habits.header)
            closing, end = self._closing(text, begin, end)
            if not self._has_tags:
                ranges.append((begin, end))
            elif own := [(a, b) for a, b in rendering.tagged if a < end and b > begin]:
                ranges += [*((max(a, begin), min(b, end)) for a, b in own), (closing, end)]
        return text, [(begin, end) for begin, end in ranges if begin < end]

    def _check_roles(self, messages: Sequence[Message]) -> None:
        """Most templates print or skip any role, so a misspelled one would pass unnoticed."""
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role not in ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", self._template):
                raise InputError(
                    f"message {number} has the role {reprlib.repr(role)}, which the chat template "
                    f"does not know. Use {one_of(ROLES)}."
                )

    def _render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, asks: bool = False
    ) -> Rendering:
        variables = {**self._named_tokens, **variables, "add_generation_prompt": asks}
        if any(map(_has_parts, messages)) and not self._takes_parts:
            messages = [
                message | {"content": text_of(message["content"])}
                if _has_parts(message)
                else message
                for message in messages
            ]
        try:
            return render(self._template, messages, variables)
        except InputError:
            if all("content" in message for message in messages):
                raise
        # Some templates need a content beside tool calls, and others tell the calls by its lack.
        return render(self._template, [{"content": ""} | each for each in messages], variables)

    def _with_turns(
        self, messages: Sequence[Message], variables: Mapping[str, Any], wanted: Sequence[int]
    ) -> Rendering:
        """Renders the chat, and locates the `wanted` turns even if no loop printed them."""
        rendering = self._render(messages, variables)
        for index in (index for index in wanted if index not in rendering.turns):
            before, after = (
                self._render(messages[:count], variables).text if count else ""
                for count in (index, index + 1)
            )
            if before == after or not (
                after.startswith(before) and rendering.text.startswith(after)
            ):
                raise InputError(
                    f"message {index + 1} cannot be found in what the chat template prints. "
                    f"{_ADVICE}, which prints each turn in a loop over `messages`."
                )
            rendering.turns[index] = len(before), len(after)
        return rendering

    def _header(self, chat: Chat) -> str:
        """Finds the generation prompt, which may depend on the system turn and the variables."""
        first = next((n for n, each in enumerate(chat.messages) if each["role"] == ASSISTANT), 0)
        try:
            text, turns, _ = self._render(chat.messages[:first], chat.variables, asks=True)
        except InputError:
            return ""
        return text[turns[first - 1][1] :] if first - 1 in turns else ""

    def _closing(self, text: str, begin: int, end: int) -> Range:
        """Locates the end token of a turn. Without one, the range is empty, at the turn's end."""
        for token in self._end_texts:
            if (at := text.rfind(token, begin, end)) >= 0:
                return at, at + len(token)
        # It may be printed after the loop, or at the start of the next turn.
        for token in self._end_texts:
            if after := re.compile(rf"\s*({re.escape(token)})").match(text, end):
                return after.span(1)
        if not self._habits.ends_in_space:
            end = begin + len(text[begin:end].rstrip())
        return end, end

    def _check_tools(self, messages: Sequence[Message], index: int, rendering: Rendering) -> None:
        turn = rendering.text[slice(*rendering.turns[index])]
        for call in messages[index].get("tool_calls", ()):
            if (name := call.get("function", call)["name"]) not in turn:
                raise InputError(
                    f"the chat template leaves out the call of {name!r} in message {index + 1}. "
                    f"{_ADVICE}, which knows tools, or write the call into the content."
                )
        if self._has_tags or index + 1 == len(messages) or messages[index + 1]["role"] != "tool":
            return
        if rendering.turns.get(index + 1, (0, 0))[0] < rendering.turns[index][1]:
            raise InputError(
                f"the chat template gives the tool's result in message {index + 2} no turn of its "
                f"own. {_ADVICE}, or put {{% generation %}} tags around what the assistant says."
            )

    @functools.cached_property
    def _end_texts(self) -> list[str]:
        return [self._tokenizer.decode([id_]).strip() for id_ in self.end_tokens]

    @functools.cached_property
    def _probe(self) -> list[Message]:
        """A chat with two replies. Some templates refuse a system turn, and others need one."""
        try:
            self._render(_PROBE, self._probe_variables)
        except InputError:
            return [{"role": "system", "content": "Be brief"}, *_PROBE]
        return _PROBE

    @functools.cached_property
    def _habits(self) -> _Habits:
        first, second = len(self._probe) - 3, len(self._probe) - 1
        text, turns, _ = self._with_turns(self._probe, self._probe_variables, (first, second))
        header, found, earlier = text[slice(*turns[first])].partition(_REPLY)
        if not found:
            raise InputError(
                f"the chat template does not print what the assistant says. {_ADVICE}."
            )
        last = text[slice(*turns[second])].partition(_REPLY)[2]
        inner, final, after = map(self._special_ids, (earlier, last, text[turns[second][1] :]))
        # The last turn may have an end-of-text after its end token, or another token in its place.
        ends = (
            inner[-1:] if inner and inner[-1] in final else (final[-1:] or after[:1]) + inner[-1:]
        )
        return _Habits(header.rstrip(" "), tuple(dict.fromkeys(ends)), not earlier.strip())

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Tells whether a content may be a list. If not, a template drops it or prints its repr."""
        variables = self._named_tokens | self._probe_variables
        probe = self._probe
        parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in probe]
        try:
            texts = {render(self._template, chat, variables).text for chat in (parts, probe)}
        except InputError:
            return False
        return len(texts) == 1

    def _special_ids(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text).tolist() if tokenizer.special_ids else []
        return [i for i in ids if i in tokenizer.special_ids and tokenizer.decode([i]).strip()]


def _has_parts(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.keys() == {"type", "text"} for part in content
    )


def _header_size(turn: str, header: str) -> int:
    """Measures how much of the generation prompt opens a turn, in whole words and tags.

    That may be only a part: the prompt may open a block of reasoning, which earlier turns lack.
    """
    size = start = len(turn) - len(turn.lstrip())
    for piece in _PIECE.findall(header.lstrip()):
        if not turn.startswith(piece, size):
            break
        size += len(piece)
    return size if size > start else 0
