"""A job's task.py in which one host, named by its agent's variable HOST, can misbehave."""

import os
import threading
import time

import jax.numpy as jnp
import numpy as np

from quadriga.train import Task

EVAL_EXAMPLES = 11
TROUBLED_STEP = 10


def build(trouble=None, host=None):
    def train_data(step, indices):
        os.write(1, f"read {step} {indices.tolist()}\n".encode())
        if os.environ["HOST"] == host and step >= TROUBLED_STEP:
            TROUBLES[trouble]()
        return examples(indices)

    return Task(
        init=lambda rng: {"w": jnp.zeros(3)},
        loss=lambda model, x, y: (((x @ model["w"] - y) ** 2).mean(), {"y": y}),
        train_data=train_data,
        eval_data=examples(np.arange(EVAL_EXAMPLES)),
        read_threads=1,
    )


def examples(indices):
    return {"x": np.sin(np.outer(indices, [1.0, 2.0, 3.0])), "y": indices % 13.0}


def fail():
    raise ValueError("this host's disk is bad")


def wait_for_ever():
    threading.Event().wait()


TROUBLES = {"fail": fail, "hang": wait_for_ever, "crawl": lambda: time.sleep(0.05)}
