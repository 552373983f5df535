"""The benchmarks' tasks that `task: lm` does not cover."""

import functools
from typing import Any

import numpy as np
from flax import nnx

from benchmarks.baselines import bare_mlp
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.lora import base_globs
from quadriga.lm.model.transformer import Transformer, leaf_shapes
from quadriga.lm.task import loss
from quadriga.train import Task

LLAMA_8B = {
    "architecture": "llama",
    "vocabulary_size": 128_256,
    "layers": 32,
    "heads": 32,
    "kv_heads": 8,
    "width": 4096,
    "mlp_width": 14_336,
}


def mlp() -> Task:
    return Task(init=bare_mlp.init, loss=bare_mlp.loss, train_data=bare_mlp.make_data())


def language_model(**settings: Any) -> Task:
    """The built-in model at any size, on one row of zeros: enough to compile its step."""
    config = TransformerConfig(**settings)
    row = np.zeros((1, config.context), np.int32)
    data = {"tokens": row, "targets": row, "mask": np.ones(row.shape, bool)}
    return Task(init=lambda rng: Transformer(config, nnx.Rngs(rng)), loss=loss, train_data=data)


def chat_model(config: TransformerConfig) -> Task:
    """LoRA on one packed row of chats, with no weights to read: enough to trace its step."""
    row = np.zeros((1, config.context), np.int32)
    data = {"tokens": row, "targets": row, "segments": row, "mask": np.ones(row.shape, bool)}
    return Task(
        init=lambda rng: Transformer(config, nnx.Rngs(rng)),
        loss=functools.partial(loss, has_prompts=True),
        train_data=data,
        freeze=base_globs(leaf_shapes(config)),
    )
