"""Encodes prompts, completions and chats, and marks the tokens that are learned."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quadriga.corpus.readers.chats import Chat, pair_chat
from quadriga.corpus.readers.decoding import checked_text
from quadriga.corpus.tokenizers.base import DEFAULT_TEMPLATE, Tokenizer, Tokens
from quadriga.corpus.tokenizers.chat_template import Message, Range
from quadriga.corpus.tokens.chat_format import ChatFormat
from quadriga.wire.errors import InputError

Variables = Mapping[str, Any] | None


class Marked(NamedTuple):
    ids: Tokens
    learned: NDArray[np.bool_]
    """Whether each token counts as a target. The first never does, since nothing predicts it."""


class TurnEncoder:
    """It needs the tokenizer to have a chat template only once it is given messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._formats: dict[bool, ChatFormat] = {}

    @property
    def has_template(self) -> bool:
        return DEFAULT_TEMPLATE in self.tokenizer.chat_templates

    @property
    def turn_ends(self) -> tuple[int, ...]:
        """The special tokens with which the template ends the assistant's turns."""
        try:
            return self._format(None).end_tokens
        except InputError:  # Plain texts need no template, and a chat will show what is wrong.
            return ()

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The template's end-of-turn tokens and the tokenizer's end-of-text, where they exist."""
        ids = (*self.turn_ends, self.tokenizer.end_of_text)
        return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None))

    def prompt(self, prompt: str | Sequence[Message], variables: Variables = None) -> Tokens:
        """Gives the tokens from which a model goes on: of messages, with the generation prompt."""
        if not isinstance(prompt, str):
            text = self._format(variables).prompt(prompt, variables or {})
            return self.tokenizer.encode(checked_text(text))
        ids = self.tokenizer.encode(checked_text(prompt))
        return np.concatenate([np.array(self.tokenizer.prefix_for(prompt, ids), np.int32), ids])

    def pair(
        self,
        prompt: str | Sequence[Message],
        completion: str | Sequence[Message],
        variables: Variables = None,
    ) -> Marked:
        """Marks the completion alone, with its end-of-text or its turns' end tokens."""
        if not (isinstance(prompt, str) and isinstance(completion, str)):
            return self._encode_chat(pair_chat(prompt, completion, variables or {}))
        tokenizer, whole = self.tokenizer, checked_text(prompt + completion)
        ids, given = join(tokenizer, *tokenizer.encode_batch([prompt, completion, whole]))
        prefix, end = tokenizer.prefix_for(whole, ids), tokenizer.end_of_text
        suffix = [] if end is None or tokenizer.ends_itself(completion, ids[given:]) else [end]
        ids = np.concatenate([np.array(prefix, np.int32), ids, np.array(suffix, np.int32)])
        return Marked(ids, np.arange(len(ids)) >= max(len(prefix) + given, 1))

    def chat(self, messages: Sequence[Message], variables: Variables = None) -> Marked:
        """Marks each of the assistant's turns, with its end token."""
        return self._encode_chat(Chat(list(messages), variables or {}))

    def write_out(self, chat: Chat) -> tuple[str, list[Range]]:
        """Returns a chat's text, and the parts of it that are learned."""
        text, ranges = self._format(chat.variables).mark(chat)
        return checked_text(text), ranges

    def encode_written(self, written: Sequence[tuple[str, list[Range]]]) -> Iterator[Marked]:
        """Encodes each text whole. A token that reaches into a learned part is learned."""
        located = self.tokenizer.encode_located([text for text, _ in written])
        for (_, ranges), (ids, offsets) in zip(written, located, strict=True):
            begins, ends = offsets.T
            # Some tokenizers leave the space before a word out of its offsets.
            begins = np.minimum(begins, np.append(0, ends[:-1])[: len(ids)])
            learned = np.zeros(len(ids), bool)
            for begin, end in ranges:
                first = int(ends.searchsorted(begin, "right"))
                # A special token that ends the header may swallow the white space after it.
                if first < len(ids) and begins[first] < begin:
                    first += self._is_marker(int(ids[first])) and ends[first] < end
                learned[max(first, 1) : begins.searchsorted(end)] = True
            yield Marked(ids, learned)

    def preview(self, marked: Marked) -> list[tuple[str, bool]]:
        """Decodes each run of tokens that are learned, or that are not, for `Task.preview`."""
        ids, learned = marked
        edges = [0, *(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(ids)]
        # Decoded alone, a run could lose the space that opens it.
        texts = ["", *(self.tokenizer.decode(ids[:edge]) for edge in edges[1:])]
        return [
            (after[len(before) :], bool(learned[edge]))
            for (before, after), edge in zip(itertools.pairwise(texts), edges, strict=False)
            if after != before
        ]

    def _encode_chat(self, chat: Chat) -> Marked:
        return next(self.encode_written([self.write_out(chat)]))

    def _format(self, variables: Variables) -> ChatFormat:
        if (has_tools := bool(variables and variables.get("tools"))) not in self._formats:
            self._formats[has_tools] = ChatFormat(self.tokenizer, has_tools)
        return self._formats[has_tools]

    def _is_marker(self, id_: int) -> bool:
        return id_ in self.tokenizer.special_ids and bool(self.tokenizer.decode([id_]).strip())


def join(
    tokenizer: Tokenizer, prompt: Tokens, completion: Tokens, whole: Tokens
) -> tuple[Tokens, int]:
    """Gives the tokens of a prompt with its completion, and how many are the prompt's alone.

    The two stay apart if they can, since the model will be asked with the prompt's own tokens. They
    cannot if that changes the text, as when a tokenizer opens every text with a space.
    """
    apart = np.concatenate([prompt, completion])
    if np.array_equal(apart, whole) or tokenizer.decode(apart) == tokenizer.decode(whole):
        return apart, len(prompt)
    shared = min(len(prompt), len(whole))
    differing = np.flatnonzero(prompt[:shared] != whole[:shared])
    return whole, int(differing[0]) if len(differing) else shared
