"""Continues a text, or holds a conversation. `quadriga sample` runs this as a process."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.lm.sampler.generate import Completions, generate
from quadriga.lm.tools.chat import converse
from quadriga.lm.tools.stored import open_model
from quadriga.train.tools.command import run_command


def sample(
    checkpoint: str,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    base: str | None = None,
    top_p: float = 1.0,
) -> str:
    """Returns the prompt followed by its continuation."""
    stored = open_model(checkpoint, base=base)
    tokenizer = stored.tokenizer
    start = TurnEncoder(tokenizer).prompt(prompt).tolist() or _start_tokens(tokenizer)
    stored.check_prompt(start)
    stops = [*stored.generation.stop_tokens, tokenizer.end_of_text]
    draw = functools.partial(
        generate,
        stored.load(),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        stop_tokens={id_ for id_ in stops if id_ is not None},
        vocabulary_size=tokenizer.vocabulary_size,
    )
    new = continuation(draw, start, tokens, stored.config.max_cached_positions, seed)
    # Decoded together, since some tokenizers drop the space that opens a text.
    return prompt + tokenizer.decode(start + new)[len(tokenizer.decode(start)) :]


def continuation(
    draw: Callable[..., Completions], prompt: list[int], count: int, context: int, seed: int
) -> list[int]:
    """Goes on past the `context` with its newest tokens, by a whole pass for each further one.

    Once the window slides, every token in it has another context, so no cache would be valid.
    """
    text = list(prompt)
    while (done := len(text) - len(prompt)) < count:
        recent, key = text[-context:], jax.random.fold_in(jax.random.key(seed), done)
        room = min(count - done, max(context - len(recent), 1))
        drawn = draw([recent], key, max_new_tokens=room, max_prompt_tokens=len(recent))
        text += drawn.tolist()[0][0]
        if drawn.stopped.item():
            break
    return text[len(prompt) :]


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    """Stands in for an empty prompt: the end-of-text token, a line break, or else token 0."""
    if tokenizer.end_of_text is not None:
        return [tokenizer.end_of_text]
    has_lines = "\n" in getattr(tokenizer, "characters", "\n")
    return (tokenizer.encode("\n").tolist() if has_lines else []) or [0]


def _answer(
    *, chat: bool, system: str | None, chat_template: str | None, **request: Any
) -> dict[str, Any]:
    if chat:
        return {"messages": converse(system=system, chat_template=chat_template, **request)}
    return {"text": sample(**request)}


if __name__ == "__main__":
    run_command(_answer)
