"""Builds the Task behind `task: lm`: a transformer, its loss and its data."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.corpus.tokenizers.base import Tokenizer
from quadriga.corpus.tokens.encoding import TOKENIZING_VERSION
from quadriga.corpus.tokens.packing import PACKING_VERSION
from quadriga.corpus.tokens.turns import TurnEncoder
from quadriga.lm import continuity
from quadriga.lm.data import Datasets, Paths, open_data
from quadriga.lm.mixture import open_mixture
from quadriga.lm.model.cross_entropy import cross_entropy
from quadriga.lm.model.transformer import Transformer
from quadriga.lm.setup import ModelArgs, Origin, open_origin, takes_model_args
from quadriga.train import Mean, Perplexity, Task

_log = logging.getLogger(__name__)


def loss(
    model: Transformer, batch: Mapping[str, jax.Array], *, has_prompts: bool = False
) -> tuple[Mean, dict[str, Perplexity]]:
    """With `has_prompts`, the output layer skips the slots that the mask leaves out."""
    x, mask = model.hidden_states(batch["tokens"], batch.get("segments")), batch["mask"].ravel()
    targets, tied = batch["targets"].ravel(), bool(model.config.tie_embeddings)
    total = cross_entropy(x, model.output_kernel(), targets, mask, tied=tied, sparse=has_prompts)
    count = mask.sum()
    nll = total / jnp.where(count, count, 1)
    return Mean(nll, weight=count), {"perplexity": Perplexity(nll, weight=count)}


@takes_model_args
def build(
    data: Paths | Mapping[str, Mapping[str, Any]],
    model: ModelArgs,
    eval_data: Paths | None = None,
    eval_tokens: int | None = None,
    text_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
) -> Task:
    """Builds the task of learning `data`. Sizes default to the pretrained model's, if any."""
    origin = open_origin(model)
    options: dict[str, Any] = {
        "eval_data": eval_data,
        "eval_tokens": eval_tokens,
        "text_field": text_field,
        "prompt_field": prompt_field,
        "completion_field": completion_field,
        "vocabulary_size": origin.vocabulary_size,
        "chat_templates": origin.chat_templates,
    }

    def open_with(tokenizer: Tokenizer | str | None) -> Datasets:
        if isinstance(data, Mapping):
            return open_mixture(data, origin.context, tokenizer, **options)
        return open_data(data, origin.context, tokenizer, **options)

    return _task(origin, open_with, origin.tokenizer)


def _task(
    origin: Origin,
    open_with: Callable[[Tokenizer | str | None], Datasets],
    wanted: Tokenizer | str | None,
) -> Task:
    datasets = open_with(wanted)
    corpus, tokenizer = datasets.corpus, datasets.corpus.tokenizer
    setup = origin.setup(tokenizer)
    if corpus.layout != "text":
        setup = setup.stopping_at(tokenizer.end_of_text)
    if datasets.has_chats:
        if not (ends := TurnEncoder(setup.tokenizer).turn_ends):
            _log.warning(
                "The chat template ends the assistant's turn with no special token of "
                f"{tokenizer.name}, so the model will have no token to stop at. If the tokenizer "
                "has an end-of-text, end the turn with {{ eos_token }}."
            )
        setup = setup.stopping_at(ends)

    def resumed_as(metadata: Mapping[str, Any]) -> Task | None:
        if not (recorded := continuity.outgrown_tokenizer(tokenizer, metadata)):
            return None
        _log.warning(
            f"{tokenizer.name} has {tokenizer.vocabulary_size:,} tokens, and the checkpoint's "
            f"model only the {recorded.vocabulary_size:,} of its tokenizer.json. The job goes on "
            "with those."
        )
        return _task(origin, open_with, recorded)

    # A pretrained model keeps its tokenizer, and shards the one that made them.
    is_fixed = origin.pretrained is not None or corpus.source == "shards"
    return setup.task(
        loss=functools.partial(loss, has_prompts=datasets.has_prompts),
        train_data=datasets.train,
        eval_data=datasets.eval,
        eval_sets=datasets.eval_sets,
        on_eval=datasets.on_eval,
        read_threads=8 if datasets.is_remote else 1,
        tokens_per_example=setup.config.context,
        flops_per_example=setup.config.flops_per_token * setup.config.context,
        metadata={"tokenizing_version": TOKENIZING_VERSION, "packing_version": PACKING_VERSION},
        data_fingerprint=datasets.fingerprint,
        data_change=functools.partial(continuity.data_change, datasets),
        preview=datasets.preview,
        resumed_as=None if is_fixed else resumed_as,
    )
