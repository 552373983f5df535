"""A tiny language model that learns from its own samples, whose lengths differ by host."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from quadriga.lm import generate
from quadriga.lm.model.transformer import Transformer
from quadriga.train import Rollout, Task
from tests.support.language_models import tiny_config

CONFIG = tiny_config("llama", vocabulary_size=12, layers=1, context=12)
NEW = 6
BLANK = {"tokens": np.zeros(NEW, np.int32)}


def rollout(model, indices, rngs):
    prompts = [[index % 12] * (1 + index % 3) for index in indices]
    drawn = generate(model, prompts, rngs, max_new_tokens=NEW, stop_tokens=range(3), batch_size=3)
    return {"tokens": drawn.tokens[:, 0]}


def loss(model, tokens):
    log_probs = jax.nn.log_softmax(model(tokens[:, :-1]))
    return -jnp.take_along_axis(log_probs, tokens[:, 1:, None], -1).mean(), {"id": tokens.mean()}


def build():
    return Task(
        init=lambda rng: Transformer(CONFIG, nnx.Rngs(rng)),
        loss=loss,
        train_data=Rollout(rollout, 50, blank=BLANK),
        eval_data=Rollout(rollout, 7, blank=BLANK),
        freeze=["blocks/0/mlp"],
    )
