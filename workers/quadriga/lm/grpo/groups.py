"""Turns a prompt's scored completions, a group, into one example for the loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quadriga.corpus.tokenizers.base import Tokens

Example = dict[str, np.ndarray]

_EPSILON = 1e-4
_FEWEST_SLOTS = 512
"""Shorter rows would save less than it costs to compile the step for them."""
_MOST_LENGTHS = 6
_SLOTS_MULTIPLE = 8


def total_rewards(scores: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Sums [completion, function] scores. The sum is NaN only where all of them are."""
    return np.where(np.isnan(scores).all(axis=1), np.nan, np.nansum(scores * weights, axis=1))


def advantages(rewards: np.ndarray) -> np.ndarray:
    """A completion without a reward gets 0, and has no part in the mean and the deviation."""
    known = rewards[~np.isnan(rewards)]
    if len(set(known)) < 2:
        return np.zeros_like(rewards)
    scaled: np.ndarray = (rewards - known.mean()) / (known.std(ddof=1) + _EPSILON)
    return np.where(np.isnan(rewards), 0, scaled)


@dataclass(frozen=True)
class Groups:
    """The shapes of a job's examples. One row holds the prompt and then all its completions."""

    generations: int
    longest_prompt: int
    max_new_tokens: int
    weights: tuple[float, ...]
    """Of each reward function."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """What rows are padded to, longest first. The last token of a row takes no slot."""
        most = self.longest_prompt + self.generations * self.max_new_tokens - 1
        shorter = (most / math.sqrt(2) ** times for times in range(1, _MOST_LENGTHS))
        slots = [most, *(count for count in shorter if count >= _FEWEST_SLOTS)]
        return tuple(math.ceil(count / _SLOTS_MULTIPLE) * _SLOTS_MULTIPLE + 1 for count in slots)

    @property
    def is_ragged(self) -> bool:
        return len(self.lengths) > 1

    def example(
        self, prompt: Tokens, completions: Sequence[Sequence[int]], scores: np.ndarray
    ) -> Example:
        tokens = np.concatenate([prompt, *completions], dtype=np.int32)
        padding = 0 if self.is_ragged else self.lengths[0] - len(tokens)
        rewards = total_rewards(scores, self.weights)
        return {
            "tokens": np.pad(tokens, (0, padding)),
            "prompt_length": np.array(len(prompt), np.int32),
            "completion_lengths": np.array(list(map(len, completions)), np.int32),
            "advantages": advantages(rewards).astype(np.float32),
            "rewards": np.nan_to_num(rewards).astype(np.float32),
            "scores": np.nan_to_num(scores).astype(np.float32),
            "is_scored": ~np.isnan(scores),
        }

    @property
    def blank(self) -> Example:
        scores = np.zeros((self.generations, len(self.weights)))
        return self.example(np.zeros(1, np.int32), [[0]] * self.generations, scores)
