"""The losses of direct preference optimization (Rafailov et al., 2023) and of IPO."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from quadriga.lm.dpo.encoding import NO_TARGET
from quadriga.lm.dpo.pairs import REFERENCE, text_length
from quadriga.lm.model.cross_entropy import token_log_probs
from quadriga.lm.model.shared_prompts import SharedPrompts
from quadriga.lm.model.transformer import Transformer
from quadriga.train import Collect, Mean

LossName = Literal["sigmoid", "ipo"]

_ROUNDING = 2.0**-20
"""Two programs may differ by this share of a log-probability, which makes no answer a winner."""


@dataclass(frozen=True)
class PreferenceLoss:
    name: LossName
    beta: float
    longest_text: int

    def __call__(
        self,
        model: Transformer,
        slots: jax.Array,
        slots_mask: jax.Array,
        lengths: jax.Array,
        common: jax.Array,
        reference: jax.Array,
    ) -> tuple[Mean, dict[str, Any]]:
        log_probs, counts = self._log_probs(model, slots, slots_mask, lengths, common[0])
        ratios = log_probs - reference
        if self.name == "ipo":  # Azar et al. (2023), with the mean over an answer's tokens.
            losses = (_margins(ratios / jnp.maximum(counts, 1)) - 1 / (2 * self.beta)) ** 2
        else:
            losses = -jax.nn.log_sigmoid(self.beta * _margins(ratios))
        rewards = self.beta * ratios
        by_pair = {
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/margins": _margins(rewards),
            "rewards/accuracies": _margins(ratios) > _ROUNDING * jnp.abs(reference).sum(axis=1),
            "logps/chosen": log_probs[:, 0],
            "logps/rejected": log_probs[:, 1],
            "logps/accuracies": _margins(log_probs) > 0,
            "logps/reference_accuracies": _margins(reference) > 0,
        }
        metrics = {name: Mean(values) for name, values in by_pair.items()}
        return Mean(losses), {**metrics, REFERENCE: Collect(log_probs)}

    def _log_probs(
        self,
        model: Transformer,
        slots: jax.Array,
        mask: jax.Array,
        lengths: jax.Array,
        common: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Gives the log-probability and the number of tokens of each answer, as [pair, 2]."""
        rows, length = mask.shape
        tokens, targets = slots.swapaxes(0, 1).reshape(-1, 2).T
        is_learned = mask.T.ravel() & (targets != NO_TARGET)
        longest = text_length(rows, length, self.longest_text)
        layout = SharedPrompts.of(lengths[:, 0], lengths[:, 1:], length, longest, common)
        x = model.hidden_states(tokens.reshape(rows, length), shared=layout)
        kernel, tied = model.output_kernel(), bool(model.config.tie_embeddings)
        values = token_log_probs(x, kernel, jnp.maximum(targets, 0), is_learned, tied=tied)
        texts = layout.places.ravel() // layout.longest
        is_own = is_learned & (texts == jnp.arange(2 * rows).reshape(rows, 2, 1))
        return jnp.where(is_own, values, 0).sum(axis=-1), is_own.sum(axis=-1)


def _margins(by_answer: jax.Array) -> jax.Array:
    return by_answer[:, 0] - by_answer[:, 1]
