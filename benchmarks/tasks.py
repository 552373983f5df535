"""The benchmarks' tasks that `task: lm` does not cover."""

from typing import Any

import numpy as np
from flax import nnx

from benchmarks.baselines import bare_mlp
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.transformer import Transformer
from quadriga.lm.task import loss
from quadriga.train import Task


def mlp() -> Task:
    return Task(init=bare_mlp.init, loss=bare_mlp.loss, train_data=bare_mlp.make_data())


def language_model(**settings: Any) -> Task:
    """The built-in model at any size, on one row of zeros: enough to compile its step."""
    config = TransformerConfig(**settings)
    row = np.zeros((1, config.context), np.int32)
    data = {"tokens": row, "targets": row, "mask": np.ones(row.shape, bool)}
    return Task(init=lambda rng: Transformer(config, nnx.Rngs(rng)), loss=loss, train_data=data)
