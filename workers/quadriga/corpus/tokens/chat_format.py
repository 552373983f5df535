"""Writes a chat out by a model's template, and finds the text that the assistant is to learn.

Prefixes of a chat cannot tell where its turns lie, since a template may print earlier turns in
another way than the last, and a search can be fooled by what a message says. So a turn is what the
template's own loop printed for the message, less the header and whatever follows the end token.
"""

import functools
import logging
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
_SYSTEM = {"role": "system", "content": "Be brief"}
_PROBE = [
    {"role": role, "content": content}
    for _ in range(2)
    for role, content in (("user", "Is it"), (ASSISTANT, _REPLY))
]
_ADVICE = "Name another template (in a job, args.chat_template)"
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)

_log = logging.getLogger(__name__)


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
        self._warned: set[str] = set()

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The special tokens that end the assistant's turns."""
        return self._habits.end_tokens

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Ends with the header of a reply, or inside the last message if it is the assistant's."""
        if not messages:
            raise InputError("the prompt has no messages. Add one, or remove the record.")
        self._check_roles(messages)
        last = messages[-1]
        if last["role"] != ASSISTANT or not (begun := text_of(last.get("content")).strip()):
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
        self._check_tools_are_printed(chat)
        self._warn_of_omissions(chat, text)
        for index in learned:
            begin, end = rendering.turns[index]
            self._check_result_is_apart(messages, index, rendering)
            if index == 0:  # The loop's first round may also print a default system turn.
                begin = max(begin, text.find(self._habits.header, begin, end))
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
        replies = (n for n, each in enumerate(chat.messages) if n and each["role"] == ASSISTANT)
        before = chat.messages[: next(replies, 0)]
        try:
            text, turns, _ = self._render(before, chat.variables, asks=True)
            if len(before) - 1 not in turns:
                return ""
            if header := text[turns[len(before) - 1][1] :]:
                return header
            # Some templates print it in the last round of their loop.
            plain = self._render(before, chat.variables).text
        except InputError:
            return ""
        return text[len(plain) :] if text.startswith(plain) else ""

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

    def _check_tools_are_printed(self, chat: Chat) -> None:
        """Renders stand-ins for calls and results, whose own words may be anywhere in the chat."""
        messages, parts = _with_stand_ins(chat.messages)
        text = self._render(messages, chat.variables).text if parts else ""
        for stand_in, part in parts.items():
            if stand_in not in text:
                raise InputError(
                    f"the chat template leaves out {part}. {_ADVICE}, which knows tools, or write "
                    "calls into the assistant's content, and results into the user's."
                )

    def _warn_of_omissions(self, chat: Chat, text: str) -> None:
        """Earlier turns are meant to lose their reasoning, so only the last message's counts."""
        first, last = chat.messages[0], chat.messages[-1]
        omitted = set()
        if first["role"] == "system" and self._drops_system:
            omitted.add("the system turn")
        if last["role"] == ASSISTANT:
            inline = _THOUGHT.match(text_of(last.get("content")))
            thought = text_of(last.get("reasoning_content") or (inline and inline[1]))
            if thought.strip() not in text:
                omitted.add("the reasoning of the last reply")
        for part in sorted(omitted - self._warned):
            self._warned.add(part)
            _log.warning(
                f"The chat template leaves out {part}, so the model never sees it. {_ADVICE} to "
                "keep it."
            )

    def _check_result_is_apart(
        self, messages: Sequence[Message], index: int, rendering: Rendering
    ) -> None:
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
    def _drops_system(self) -> bool:
        try:
            text = self._render([_SYSTEM, *_PROBE], self._probe_variables).text
        except InputError:
            return False
        return _SYSTEM["content"] not in text

    @functools.cached_property
    def _probe(self) -> list[Message]:
        """A chat with two replies. Some templates refuse a system turn, and others need one."""
        try:
            self._render(_PROBE, self._probe_variables)
        except InputError:
            return [_SYSTEM, *_PROBE]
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


def _with_stand_ins(messages: Sequence[Message]) -> tuple[list[Message], dict[str, str]]:
    """Gives each tool call a unique name and each result a unique text, and says whose they are."""
    parts: dict[str, str] = {}

    def stand_in(part: str) -> str:
        parts[word := f"standin{len(parts)}x"] = part
        return word

    def renamed(call: dict[str, Any], number: int) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": renamed(call["function"], number)}
        return call | {"name": stand_in(f"the call of {call['name']!r} in message {number}")}

    copies = [dict(message) for message in messages]
    for number, message in enumerate(copies, 1):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [renamed(call, number) for call in calls]
        if message["role"] == "tool":
            message["content"] = stand_in(f"the tool's result in message {number}")
    return copies, parts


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
