"""`quadriga sample --chat`: a conversation, with a message on each line of standard input."""

import contextlib
import functools
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from quadriga.corpus.tokenizers.base import Tokens
from quadriga.corpus.tokenizers.chat_template import Message, with_chat_template
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.lm.sampler.generate import generate, padded_length
from quadriga.lm.tools.stored import StoredModel, open_model
from quadriga.wire.errors import InputError
from quadriga.wire.terminal_text import escape_controls

_FIRST_PADDED_LENGTH = 1024
"""The sampler compiles again only for a conversation longer than this."""
_REPLY_SHARE = 4
"""Earlier turns make way until one part in so many of the context is free for the reply."""


def converse(
    checkpoint: str,
    prompt: str = "",
    system: str | None = None,
    chat_template: str | None = None,
    base: str | None = None,
    **sampling: Any,
) -> list[Message]:
    """Prints a reply to `prompt`, if there is one, and to each line. Returns all the messages."""
    stored = open_model(checkpoint, base=base)
    encoder = TurnEncoder(with_chat_template(stored.tokenizer, chat_template))
    if not encoder.has_template:
        raise InputError(
            f"{checkpoint} has no chat template. Give --chat-template a .jinja file or a model "
            "that has one, or leave out --chat to continue a text."
        )
    conversation = Conversation(stored, encoder, system, **sampling)
    is_typed = sys.stdin.isatty()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        for line in itertools.chain([prompt], _typed_lines() if is_typed else _piped_lines()):
            try:
                if line.strip():
                    _print_reply(conversation, line)
            except InputError as error:
                if not is_typed:
                    raise
                _note(str(error))
    return conversation.messages


class Conversation:
    def __init__(
        self,
        stored: StoredModel,
        encoder: TurnEncoder,
        system: str | None,
        *,
        tokens: int,
        seed: int,
        **filters: Any,
    ) -> None:
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self.notes: list[str] = []
        """What the user should know about the latest reply."""
        self._stored, self._encoder, self._seed = stored, encoder, seed
        self._context, self._forgotten = stored.config.max_cached_positions, 0
        self._tokens = min(tokens, self._context)
        # A template that refuses a system turn does so before the weights are read.
        encoder.prompt([*self.messages, {"role": "user", "content": ""}])
        self._drawn = queue.SimpleQueue[Any]()
        self._stops = {*stored.generation.stop_tokens, *encoder.stop_tokens}
        self._generate: Callable[..., Any] = functools.partial(
            generate,
            stored.load(),
            max_new_tokens=self._tokens,
            stop_tokens=self._stops,
            vocabulary_size=encoder.tokenizer.vocabulary_size,
            on_tokens=lambda _, tokens: self._drawn.put(int(tokens[0])),
            **filters,
        )

    def reply_to(self, text: str) -> Iterator[str]:
        """Yields the reply in pieces, as they are drawn."""
        messages = [*self.messages, {"role": "user", "content": text}]
        room = min(self._tokens, max(self._context // _REPLY_SHARE, 1))
        ids, forgotten = fitting_prompt(self._encoder.prompt, messages, self._context, room)
        self._stored.check_prompt(ids.tolist())
        self.notes, new, shown = [], [], ""
        if forgotten and not self._forgotten:
            self.notes.append(
                f"The conversation has outgrown the model's context of {self._context:,} tokens, "
                "so the model no longer sees the oldest exchanges."
            )
        decode, is_stopped = self._encoder.tokenizer.decode, False
        for token in self._draw(ids):
            if not (is_stopped := token in self._stops):
                new.append(token)
                # A character may span tokens, and is a replacement character until its last.
                piece = decode(new).rstrip("\N{REPLACEMENT CHARACTER}")[len(shown) :]
                shown += piece
                yield piece
        yield decode(new)[len(shown) :]
        if not is_stopped:
            is_full = len(ids) + len(new) >= self._context
            cause = "The model's context is full." if is_full else "--tokens allows more."
            self.notes.append(f"The reply was cut off after {len(new):,} tokens. {cause}")
        self.messages = [*messages, {"role": "assistant", "content": decode(new)}]
        self._forgotten += forgotten

    def _draw(self, ids: Tokens) -> Iterator[int]:
        """The sampler runs on another thread, so that this one can print and be interrupted."""
        key = jax.random.fold_in(jax.random.key(self._seed), len(self.messages))
        length = padded_length(len(ids), _FIRST_PADDED_LENGTH)

        def work() -> None:
            try:
                self._generate([ids], key, max_prompt_tokens=length)
                jax.effects_barrier()
                self._drawn.put(None)
            except Exception as error:
                self._drawn.put(error)

        threading.Thread(target=work, daemon=True).start()
        for item in iter(self._drawn.get, None):
            if isinstance(item, Exception):
                raise item
            yield item


def fitting_prompt(
    encode: Callable[[Sequence[Message]], Tokens], messages: list[Message], context: int, room: int
) -> tuple[Tokens, int]:
    """Drops the oldest exchanges until a reply has `room`. Also returns how many it dropped."""
    first = int(messages[0]["role"] == "system")
    for dropped, start in enumerate(range(first, len(messages), 2)):
        ids = encode([*messages[:first], *messages[start:]])
        is_last = start == len(messages) - 1
        if len(ids) + (1 if is_last else room) <= context:
            return ids, dropped
    raise InputError(
        f"This message takes {len(ids):,} tokens with the template and any system turn, which "
        f"leaves no room for a reply in the model's context of {context:,}. Shorten it."
    )


def _print_reply(conversation: Conversation, line: str) -> None:
    for piece in conversation.reply_to(line):
        print(escape_controls(piece), end="", flush=True)
    print(flush=True)
    for note in conversation.notes:
        _note(note)


def _note(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives `input` line editing and a history.
    _note("Type a message and press Enter. Ctrl-D ends the conversation.")
    with contextlib.suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
    _note("")


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"Line {number} of the input is not UTF-8. Save it so.") from None
