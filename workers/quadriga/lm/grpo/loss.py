"""The policy gradient of completions that the current weights have sampled, and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from quadriga.lm.grpo.deviation import Deviation, RewardMean
from quadriga.lm.grpo.reference import WithReference
from quadriga.lm.model.cross_entropy import cross_entropy, token_log_probs
from quadriga.lm.model.shared_prompts import SharedPrompts
from quadriga.lm.model.transformer import Transformer
from quadriga.train import Mean, Metric

Batch = Mapping[str, jax.Array]


@dataclass(frozen=True)
class PolicyLoss:
    temperature: float
    beta: float
    longest_text: int
    """The most tokens in a prompt with one completion."""
    reward_names: tuple[str, ...]
    stop_tokens: tuple[int, ...]

    def __call__(
        self, model: Transformer, batch: Batch, train: bool, tokens_mask: object = None
    ) -> tuple[Mean, dict[str, Metric]]:
        """Naming `tokens_mask` tells the trainer which field it has to pad."""
        tokens, last = batch["tokens"], batch["prompt_length"][:, None] - 1
        # Each completion begins with its own copy of the prompt's last token, which predicts it.
        slots, lengths = tokens.shape[1] - 1, batch["completion_lengths"]
        layout = SharedPrompts.of(last[:, 0], lengths, slots, self.longest_text - 1)
        opening = jnp.take_along_axis(tokens, last, axis=1)
        inputs = jnp.where(layout.positions == last, opening, tokens[:, :-1])
        mask = layout.continuation.ravel() >= 0
        advantages = jnp.take_along_axis(batch["advantages"], layout.continuation, axis=1)
        advantages = jnp.where(mask, advantages.ravel(), 0)
        targets, tied = tokens[:, 1:].ravel(), bool(model.config.tie_embeddings)

        def states_of(model: Transformer) -> tuple[jax.Array, jax.Array]:
            x = model.hidden_states(inputs, shared=layout)
            return x / self.temperature, model.output_kernel()

        metrics = self._metrics(batch)
        if self.beta:
            assert isinstance(model, WithReference)
            log_probs, first = (
                token_log_probs(*states_of(own), targets, mask, tied=tied)
                for own in (model, model.as_started())
            )
            gap = jax.lax.stop_gradient(first) - log_probs
            kl = jnp.expm1(gap) - gap
            # The ratio to the sampling policy is 1, and so never clipped, but it has a gradient.
            ratio = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs))
            loss = Mean(ratio * (self.beta * kl - advantages), weight=mask)
            return loss, metrics | {"kl": Mean(kl, weight=mask)}
        total = -advantages.sum()
        if train:  # The same gradient as that ratio's, without computing the logits twice.
            nll = cross_entropy(*states_of(model), targets, advantages, tied=tied, sparse=True)
            total += nll - jax.lax.stop_gradient(nll)
        return Mean(total / jnp.maximum(mask.sum(), 1), weight=mask.sum()), metrics

    def _metrics(self, batch: Batch) -> dict[str, Metric]:
        lengths, is_scored = batch["completion_lengths"], batch["is_scored"]
        ends = batch["prompt_length"][:, None] + jnp.cumsum(lengths, axis=1) - 1
        last_tokens = jnp.take_along_axis(batch["tokens"], ends, axis=1)
        is_clipped = (last_tokens[..., None] != jnp.array(self.stop_tokens)).all(axis=-1)
        metrics: dict[str, Metric] = {
            "reward": RewardMean(batch["rewards"], weight=is_scored.any(axis=-1)),
            "reward_std": Deviation(batch["rewards"], is_scored.any(axis=-1)),
            "frac_reward_zero_std": Mean(~batch["advantages"].any(axis=1)),
            "completions/mean_length": Mean(lengths),
            "completions/clipped_ratio": Mean(is_clipped),
        }
        for index, name in enumerate(self.reward_names):
            scores, counted = batch["scores"][..., index], is_scored[..., index]
            metrics[f"rewards/{name}/mean"] = RewardMean(scores, weight=counted)
            metrics[f"rewards/{name}/std"] = Deviation(scores, counted)
        return metrics
