"""Checks the sampler's arguments, and divides the prompts into batches of a few shapes."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.lm.model.transformer import Transformer
from quadriga.lm.sampler.decoding import Decoding, Prompts
from quadriga.lm.sampler.devices import ModelDevices, program
from quadriga.train.core.arithmetic import job_arithmetic
from quadriga.train.core.precision import computing_in
from quadriga.wire.errors import InputError


@dataclasses.dataclass(frozen=True)
class Completions:
    tokens: np.ndarray
    """[prompt, completion, max_new_tokens], with zeros after each completion's end."""
    lengths: np.ndarray
    """[prompt, completion]. A stop token counts, and is among the `tokens`."""
    stopped: np.ndarray
    """[prompt, completion]: whether it ends with a stop token, and so was not cut off."""

    def tolist(self) -> list[list[list[int]]]:
        """Gives the ids of each prompt's completions, without their stop tokens."""
        return [
            [row[:end].tolist() for row, end in zip(rows, ends, strict=True)]
            for rows, ends in zip(self.tokens, self.lengths - self.stopped, strict=True)
        ]


def generate(
    model: Transformer,
    prompts: Sequence[Sequence[int] | np.ndarray],
    rng: jax.Array | None = None,
    *,
    max_new_tokens: int,
    completions: int = 1,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    stop_tokens: int | Collection[int] = (),
    vocabulary_size: int | None = None,
    max_prompt_tokens: int | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    deterministic: bool | None = None,
    on_tokens: Callable[[Any, Any], None] | None = None,
) -> Completions:
    """Continues each prompt, until a stop token, `max_new_tokens` or the model's last position.

    Args:
        model: The language model. It runs on all the devices that its weights lie on.
        prompts: The token ids of each. They may differ in length.
        rng: One key, or one for each prompt. A completion's random draws depend only on its
            prompt's key and its number. From one key, prompt i gets `fold_in(rng, i)`.
        max_new_tokens: The most tokens in a completion.
        completions: How many to draw for each prompt, which is read only once.
        temperature: Divides the logits. 0 takes the likeliest token, and needs no `rng`.
        top_k: Draws among this many of the likeliest tokens. 0 keeps all.
        top_p: Then draws among the fewest likeliest that hold this much probability.
        stop_tokens: The id, or the ids, that end a completion.
        vocabulary_size: The tokenizer's, if the model's is padded. No higher id is drawn.
        max_prompt_tokens: Pads all prompts to this length, so that it compiles only once.
            Default: the smallest of 128, 512, 2,048 and so on that fits.
        batch_size: The prompts that a device takes at once. Default: as many as pay and fit.
        precision: As a job's. Default: that of the job whose `on_eval` or data calls it.
        deterministic: Takes each prompt by itself, so that not even rounding depends on the
            others or on the devices. Default: as that job does.
        on_tokens: For streaming. Takes the index of each new token and that token of each row of
            a batch. It is compiled in, so pass the same function each time.
    """
    if not isinstance(model, Transformer):
        raise InputError(f"generate takes a model of `task: lm`, not a {type(model).__name__}.")
    job, config, devices = job_arithmetic(), model.config, ModelDevices.of(model)
    deterministic = job.deterministic if deterministic is None else deterministic
    _check_counts(1, max_new_tokens=max_new_tokens, completions=completions)
    _check_counts(0, top_k=top_k)
    optional = {
        "vocabulary_size": vocabulary_size,
        "max_prompt_tokens": max_prompt_tokens,
        "batch_size": batch_size,
    }
    _check_counts(1, **{name: value for name, value in optional.items() if value is not None})
    if not (_is_number(temperature) and 0 <= temperature < math.inf):
        raise InputError(f"temperature is {temperature!r}. Use 0 or more.")
    if not (_is_number(top_p) and 0 < top_p <= 1):
        raise InputError(f"top_p is {top_p!r}. Use a number above 0, up to 1.")
    if precision not in (None, "float32", "bfloat16"):
        raise InputError(f"precision is {precision!r}. Use float32 or bfloat16.")
    limit = min(config.max_cached_positions, max_prompt_tokens or config.max_cached_positions)
    ids = [_checked(prompt, i, limit, config.vocabulary_size) for i, prompt in enumerate(prompts)]
    keys = _keys(rng, len(ids), is_needed=temperature > 0)
    settings = Decoding(
        max_new_tokens,
        completions,
        temperature == 0,
        top_k,
        _stop_ids(stop_tokens),
        vocabulary_size or config.vocabulary_size,
        devices.platform,
        on_tokens,
    )
    padded = [limit if max_prompt_tokens else min(padded_length(len(own)), limit) for own in ids]
    if not deterministic:
        padded = [max(padded, default=0)] * len(ids)

    def prompts_at_once(count: int, length: int) -> int:
        even = _evenly(count, devices.replicas, devices.most_prompts(config, settings, length))
        return devices.replicas * (1 if deterministic else batch_size or even)

    run, shape = program(devices, settings, deterministic), (len(ids), completions)
    filters = np.float32(temperature), None if top_p == 1 else np.float32(top_p)
    results = [np.zeros((*shape, max_new_tokens), np.int32), np.zeros(shape, np.int32)]
    results.append(np.zeros(shape, bool))
    for members, size, length in _batches(padded, prompts_at_once):
        batch = _padded([ids[i] for i in members], keys[np.resize(members, size)], length)
        with computing_in(precision or job.precision):
            drawn = jax.device_get(run(model, batch, *filters))
        for whole, rows in zip(results, drawn, strict=True):
            whole[members] = rows.reshape(size, *whole.shape[1:])[: len(members)]
    return Completions(*results)


def _check_counts(least: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Integral) or int(value) < least:
            raise InputError(f"{name} is {value!r}. Use a whole number, {least} or more.")


def _is_number(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"


def _stop_ids(given: Any) -> tuple[int, ...]:
    ids = np.ravel(list(given) if isinstance(given, Set) else given)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"stop_tokens is {given!r}. Give token ids.")
    return tuple(np.unique(ids).tolist())


def _checked(prompt: Any, index: int, limit: int, vocabulary_size: int) -> np.ndarray:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"Prompt {index} is not a list of token ids. Give generate a list of encoded prompts."
        )
    if not 0 < len(ids) <= limit:
        raise InputError(f"Prompt {index} has {len(ids):,} tokens. Give it 1 to {limit:,}.")
    if (outside := ids[(ids < 0) | (ids >= vocabulary_size)]).size:
        raise InputError(
            f"Prompt {index} has the id {outside[0]}, which is outside the model's vocabulary of "
            f"{vocabulary_size:,}."
        )
    return ids


def _keys(rng: Any, count: int, *, is_needed: bool) -> jax.Array:
    """Gives a key for each prompt, tied to no device."""
    if rng is None and is_needed:
        raise InputError("generate needs an rng, such as jax.random.key(0), or temperature=0.")
    rng = jax.random.key(0) if rng is None else rng
    is_typed = jnp.issubdtype(getattr(rng, "dtype", int), jax.dtypes.prng_key)
    if not is_typed or rng.shape not in ((), (count,)):
        raise InputError(f"rng must be one key from jax.random.key, or {count}: one a prompt.")
    rng = jax.random.wrap_key_data(jax.device_get(jax.random.key_data(rng)), dtype=rng.dtype)
    return rng if rng.ndim else jax.vmap(jax.random.fold_in, (None, 0))(rng, np.arange(count))


def padded_length(length: int, shortest: int = 128) -> int:
    """Lengths grow fourfold, since each is compiled, and padding costs only some attention."""
    bucket = shortest
    while bucket < length:
        bucket *= 4
    return bucket


def _evenly(count: int, replicas: int, most: int) -> int:
    """The size of each replica's batch that takes the fewest rounds and the least padding."""
    share = math.ceil(count / replicas)
    return math.ceil(share / math.ceil(share / most))


def _batches(
    lengths: Sequence[int], prompts_at_once: Callable[[int, int], int]
) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yields the prompts in each batch, and the size and the length that it is padded to."""
    for length in sorted(set(lengths)):
        members = np.flatnonzero(np.equal(lengths, length))
        size = prompts_at_once(len(members), length)
        for start in range(0, len(members), size):
            yield members[start : start + size], size, length


def _padded(prompts: Sequence[np.ndarray], keys: jax.Array, length: int) -> Prompts:
    tokens, lengths = np.zeros((len(keys), length), np.int32), np.zeros(len(keys), np.int32)
    for row, ids in enumerate(prompts):
        tokens[row, : len(ids)], lengths[row] = ids, len(ids)
    return Prompts(tokens, lengths, keys)
