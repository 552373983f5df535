"""`task: lm`."""

import dataclasses
import functools
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from quadriga.corpus.encoding import TOKENIZING_VERSION
from quadriga.lm import continuity
from quadriga.lm.config import Config
from quadriga.lm.cross_entropy import cross_entropy
from quadriga.lm.data import Paths, open_data
from quadriga.lm.hf.generation import fine_tuned, from_scratch
from quadriga.lm.hf.pretrained import pretrained_config, pretrained_tokenizer, pretrained_weights
from quadriga.lm.model import Transformer
from quadriga.train import Mean, Perplexity, Task
from quadriga.wire import schema


def loss(model: Transformer, batch: Mapping[str, jax.Array]) -> tuple[Mean, dict[str, Perplexity]]:
    features, mask = model.features(batch["tokens"], batch.get("segments")), batch["mask"].ravel()
    total = cross_entropy(features, model.output_kernel(), batch["targets"].ravel(), mask)
    count = mask.sum()
    nll = total / jnp.where(count, count, 1)
    return Mean(nll, weight=count), {"perplexity": Perplexity(nll, weight=count)}


def build(
    data: Paths,
    tokenizer: str | None = None,
    architecture: str | None = None,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    context: int | None = None,
    dropout: float = 0.0,
    pretrained: str | os.PathLike[str] | None = None,
    kv_heads: int | None = None,
    head_size: int | None = None,
    mlp_width: int | None = None,
    rope_theta: float | None = None,
    tie_embeddings: bool | None = None,
    scan: bool = False,
    remat: bool | None = None,
    eval_data: Paths | None = None,
    eval_tokens: int | None = None,
    text_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
) -> Task:
    """A transformer that learns `data`. Sizes default to Config's, or the pretrained model's."""
    settings = {
        "architecture": architecture,
        "layers": layers,
        "heads": heads,
        "width": width,
        "context": context,
        "dropout": dropout,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "mlp_width": mlp_width,
        "rope_theta": rope_theta,
        "tie_embeddings": tie_embeddings,
        "scan": scan,
        "remat": remat,
    }
    open_corpus = functools.partial(
        open_data,
        data,
        eval_data=eval_data,
        eval_tokens=eval_tokens,
        text_field=text_field,
        prompt_field=prompt_field,
        completion_field=completion_field,
    )
    if pretrained is None:
        opened = open_corpus(Config.context if context is None else context, tokenizer)
        coder = opened.tokenizer
        settings["vocabulary_size"] = coder.vocabulary_size
        config, weights = schema.read(Config, settings, "args."), None
        generation = from_scratch(coder)
    else:
        model = str(pretrained)
        config = pretrained_config(model, settings)
        own = None if tokenizer else pretrained_tokenizer(model)
        opened = open_corpus(
            config.context, own or tokenizer, vocabulary_size=config.vocabulary_size
        )
        # Shards carry a tokenizer with the same ids, but perhaps without the model's chat template.
        coder = own or opened.tokenizer
        weights = functools.partial(pretrained_weights, model, config)
        generation = fine_tuned(model, opened.corpus, own is not None)
    return Task(
        init=lambda rng: Transformer(config, nnx.Rngs(rng)),
        weights=weights,
        loss=loss,
        train_data=opened.train,
        eval_data=opened.eval,
        read_threads=1,
        tokens_per_example=config.context,
        flops_per_example=config.flops_per_token * config.context,
        metadata={
            "lm": dataclasses.asdict(config),
            "generation": generation.to_metadata(),
            "tokenizing_version": TOKENIZING_VERSION,
            **coder.to_metadata(),
        },
        data_fingerprint=opened.fingerprint,
        data_change=functools.partial(continuity.data_change, opened.corpus, bool(eval_data)),
        check_metadata=functools.partial(continuity.check_metadata, config, coder),
    )
