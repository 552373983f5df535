"""Makes a step's examples: samples completions with the current weights, and scores them."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.lm.grpo import samples
from quadriga.lm.grpo.groups import Example, Groups, total_rewards
from quadriga.lm.grpo.prompts import Encoded
from quadriga.lm.grpo.rewards import Completion, Rewards
from quadriga.lm.model.transformer import Transformer
from quadriga.lm.sampler.generate import generate
from quadriga.train import Rollout, Text

_SHOWN_EVERY = 10
"""The samples of this many first steps are shown, and then those of one step in this many."""
_LONGEST_FIXED_PROMPT = 512
"""Up to here, padding all prompts to the longest costs less than compiling for several lengths."""
_TRIAL = "This stands in for a completion: 42."

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampler:
    tokenizer: Tokenizer
    rewards: Rewards
    groups: Groups
    temperature: float
    top_k: int
    top_p: float
    stop_tokens: tuple[int, ...]

    def data(self, prompts: Sequence[Encoded], *, train: bool) -> Rollout:
        times_unscored = itertools.count(1)

        def rollout(
            model: Transformer,
            indices: np.ndarray,
            rngs: jax.Array,
            step: int,
            reseed: Callable[[int], None],
            show: Callable[[str, Text], None],
        ) -> list[Example]:
            chosen, scored = [prompts[index] for index in indices], []
            for row, completions in enumerate(self._sample(model, chosen, rngs)):
                reseed(row)
                scored.append(self._score(chosen[row], completions, step - 1 if train else step))
            if all(np.isnan(group.scores).all() for group in scored):
                _warn_of_no_reward(scored, step, next(times_unscored), train=train)
            if not train or step <= _SHOWN_EVERY or step % _SHOWN_EVERY == 0:
                first = scored[: samples.MOST_PROMPTS]
                show("completions", Text(samples.describe(first, self.rewards.names)))
            return [
                self.groups.example(tokens, [c.tokens for c in group.completions], group.scores)
                for (_, tokens), group in zip(chosen, scored, strict=True)
            ]

        return Rollout(rollout, size=len(prompts), blank=self.groups.blank)

    def preview(self, item: Encoded) -> list[tuple[str, bool]]:
        """Shows a prompt as the model reads it, and tries the rewards on a stand-in completion."""
        known = getattr(self.tokenizer, "characters", _TRIAL)
        text = "".join(character for character in _TRIAL if character in known)
        trial = Completion(text, [*self.tokenizer.encode(text).tolist(), *self.stop_tokens[:1]])
        group = self._score(item, [trial] * self.groups.generations, steps_taken=0)
        reward = samples.describe_reward(group.rewards[0], group.scores[0], self.rewards.names)
        return [(self.tokenizer.decode(item.tokens), False), (text, True), (f"\n{reward}", False)]

    def _sample(
        self, model: Transformer, prompts: Sequence[Encoded], rngs: jax.Array
    ) -> list[list[Completion]]:
        longest = self.groups.longest_prompt
        sampled = generate(
            model,
            [item.tokens for item in prompts],
            rngs,
            max_new_tokens=self.groups.max_new_tokens,
            completions=self.groups.generations,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            stop_tokens=self.stop_tokens,
            vocabulary_size=self.tokenizer.vocabulary_size,
            max_prompt_tokens=longest if longest <= _LONGEST_FIXED_PROMPT else None,
        )
        groups = zip(sampled.tokens, sampled.lengths, strict=True)
        return [list(map(self._completion, rows, lengths)) for rows, lengths in groups]

    def _completion(self, row: Any, length: int) -> Completion:
        tokens = row[:length].tolist()
        spoken = tokens[:-1] if tokens[-1] in self.stop_tokens else tokens
        return Completion(self.tokenizer.decode_without_special(spoken), tokens)

    def _score(
        self, item: Encoded, completions: Sequence[Completion], steps_taken: int
    ) -> samples.Scored:
        scores = self.rewards.score(item.prompt, completions, steps_taken)
        totals = total_rewards(scores, self.groups.weights)
        return samples.Scored(item.prompt, completions, scores, totals)


def _warn_of_no_reward(
    groups: Sequence[samples.Scored], step: int, times: int, *, train: bool
) -> None:
    """Warns the 1st, 2nd, 4th, 8th... time, so that a lasting fault does not flood the log."""
    if times.bit_count() == 1:
        when = f"At step {step}" if train else f"In the evaluation at step {step}"
        again = f" That has now happened {times:,} times." * (times > 1)
        _log.warning(
            f"{when}, every reward is None for all completions of {len(groups):,} prompts, "
            f"beginning with {groups[0].prompt.place}, so they count for nothing.{again} Check "
            "that the reward returns its numbers."
        )
