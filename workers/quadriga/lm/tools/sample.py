"""Generates text with a key-value cache. `quadriga sample` runs this as a process."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.lm.model.attention import attention
from quadriga.lm.model.transformer import Transformer
from quadriga.lm.tools.stored import open_model
from quadriga.train.tools.command import run_command
from quadriga.wire.errors import InputError

Cache = list[tuple[jax.Array, jax.Array]]
"""Each layer's keys and values, [1, head, position, feature]."""


def sample(
    checkpoint: str,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    base: str | None = None,
) -> str:
    """Returns the prompt followed by its continuation."""
    stored = open_model(checkpoint, base=base)
    tokenizer = stored.tokenizer
    ids = tokenizer.encode(prompt)
    start = [*tokenizer.prefix_for(prompt, ids), *ids.tolist()] or _start_tokens(tokenizer)
    if (highest := max(start)) >= stored.config.vocabulary_size:
        raise InputError(
            f"The prompt has the token {tokenizer.decode([highest])!r}, whose id {highest} is "
            f"outside the model's vocabulary of {stored.config.vocabulary_size}. Leave it out."
        )
    stops = {*stored.generation.stop_tokens, tokenizer.end_of_text} - {None}
    limits: dict[str, Any] = {"stop_tokens": stops, "choices": tokenizer.vocabulary_size}
    new = generate(stored.load(), start, tokens, temperature, top_k, seed, **limits)
    # Decoded together, since some tokenizers drop the space that opens a text.
    return prompt + tokenizer.decode(start + new)[len(tokenizer.decode(start)) :]


def generate(
    model: Transformer,
    prompt: list[int],
    count: int,
    temperature: float,
    top_k: int,
    seed: int,
    *,
    stop_tokens: Collection[int] = (),
    choices: int | None = None,
) -> list[int]:
    """Samples up to `count` more tokens, with ids below `choices`.

    Temperature 0 takes the likeliest, and top_k 0 considers all.
    """
    window = min(model.config.max_cached_positions, len(prompt) + count)
    leaves, structure = jax.tree.flatten(model)  # A list is quicker to pass for every token.

    @functools.partial(jax.jit, donate_argnames="cache")
    def next_token(
        leaves: list[jax.Array], tokens: jax.Array, last: int, index: int, cache: Cache | None
    ) -> tuple[jax.Array, Cache]:
        logits, cache = _decode(jax.tree.unflatten(structure, leaves), tokens, last, cache)
        logits = logits[:choices]
        if not temperature:
            return jnp.argmax(logits), cache
        best, ids = jax.lax.top_k(logits, min(top_k or len(logits), len(logits)))
        key = jax.random.fold_in(jax.random.key(seed), index)
        return ids[jax.random.categorical(key, best / temperature)], cache

    tokens, cache = list(prompt), None
    for index in range(count):
        recent = np.array(tokens[-window:], np.int32)
        # Once the window slides, every token in it has another context, so the cache is stale.
        if cache is None or len(tokens) > window:
            given, cache = np.pad(recent, (0, window - len(recent))), None
        else:
            given = recent[-1:]
        token, cache = next_token(leaves, given, len(recent) - 1, index, cache)
        if int(token) in stop_tokens:
            break
        tokens.append(int(token))
    return tokens[len(prompt) :]


def _decode(
    model: Transformer, tokens: jax.Array, last: int, cache: Cache | None
) -> tuple[jax.Array, Cache]:
    """Computes the logits at position `last`, from a whole window or a cache and one token."""
    window = cache[0][0].shape[2] if cache else len(tokens)
    positions = jnp.array([last]) if cache else jnp.arange(window)

    def attend(own: Any, q: jax.Array, k: jax.Array, v: jax.Array, span: int | None) -> Any:
        if own is None:
            return attention(q, k, v, None, span), (k, v)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=last, axis=2)
        keys, values = put(own[0], k), put(own[1], v)
        scores = q.reshape(*keys.shape[:2], -1, q.shape[3]) @ keys.mT * q.shape[3] ** -0.5
        ages = last - jnp.arange(window)
        weights: Any = jax.nn.softmax(scores, where=(ages >= 0) & (ages < (span or window)))
        return jnp.reshape(weights @ values, q.shape), (keys, values)

    x, updated = model.decode(tokens[None], positions[None], window, attend, cache)
    return x[0, 0 if cache else last] @ model.output_kernel(), updated


def _start_tokens(tokenizer: Tokenizer) -> list[int]:
    """Stands in for an empty prompt: the end-of-text token, a line break, or else token 0."""
    if tokenizer.end_of_text is not None:
        return [tokenizer.end_of_text]
    has_lines = "\n" in getattr(tokenizer, "characters", "\n")
    return (tokenizer.encode("\n").tolist() if has_lines else []) or [0]


if __name__ == "__main__":
    run_command(lambda **request: {"text": sample(**request)})
