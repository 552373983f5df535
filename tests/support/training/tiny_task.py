"""A linear regression that travels as a job's task.py, with knobs for tests of the service."""

import hashlib
import os
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from quadriga.train import Perplexity, Task


def build(brake=None, brake_after=0, fail_at=None, show=()):
    """While the file `brake` exists, the steps after `brake_after` crawl.

    The job can still save and stop meanwhile, which it could not behind a read that blocks.
    """
    print("pid", os.getpid())
    for name in show:
        value = os.environ[name]
        print(name, value, hashlib.sha256(value.encode()).hexdigest())

    def train_data(step, indices):
        if step == fail_at:
            raise ValueError(f"no data for step {step}")
        if brake and step > brake_after and Path(brake).exists():
            time.sleep(0.2)
        return examples(indices)

    return Task(
        init=lambda rng: {"w": jnp.zeros(3)},
        loss=loss,
        train_data=train_data,
        eval_data=examples(np.arange(16)),
        read_threads=1,
        tokens_per_example=3,
    )


def examples(indices):
    x = np.sin(np.outer(indices, [1.0, 2.0, 3.0]))
    return {"x": x, "y": x @ [1.0, -1.0, 0.5] + 0.3 * np.cos(7.0 * indices)}


def loss(model, x, y):
    errors = (x @ model["w"] - y) ** 2
    return errors.mean(), {"perplexity": Perplexity(errors), "distance": jnp.sqrt(errors)}
