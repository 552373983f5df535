"""Tasks that compile in a moment, and shorthands for training them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

from quadriga.train import Mean, Task, fit
from quadriga.train.core.gang import Gang
from quadriga.train.planning.plan import make_plan
from quadriga.train.step.trainer import Trainer
from quadriga.wire.jobs.spec import parse_spec

SGD = {"name": "sgd", "learning_rate": 0.1}
STRATEGIES = ("shard_map", "pmap")


def job(devices=1, strategy="shard_map", **keys):
    placement = {"resources": {"devices": devices}, "parallelism": {"strategy": strategy}}
    return {"steps": 4, "batch_size": 8, "optimizer": SGD} | placement | keys


def train(task, **keys):
    return fit(task, quiet=True, **job(**keys))


def plan_for(task, **keys):
    spec = parse_spec({"task": "task.py:build"} | job(**keys))
    return make_plan(task, spec, spec.resources.devices)


def trainer_for(task, devices, **keys):
    trainer = Trainer(*plan_for(task, devices=len(devices), **keys), devices)
    trainer.start(Gang(devices))
    return trainer


def column(result, name):
    """A metric by step, for the steps that have it."""
    return {line["step"]: line[name] for line in result.history if name in line}


def without_times(history):
    timed = ("time", "data_wait_seconds")
    return [{name: v for name, v in line.items() if name not in timed} for line in history]


def examples(count, seed=0):
    """The mask gives microbatches unequal weights, and some of them none."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3)).astype(np.float32)
    mask = rng.random((count, 2)) < rng.random((count, 1))
    return {"x": x, "y": np.sin(x[:, :2]) + x[:, 2:], "mask": mask}


def mlp_params():
    rng = np.random.default_rng(1)

    def dense(*shape):
        kernel, bias = (0.5 * rng.normal(size=s).astype(np.float32) for s in (shape, shape[1]))
        return {"kernel": kernel, "bias": bias}

    return {"hidden": dense(3, 5), "head": dense(5, 2)}


def mlp_errors(params, x, y):
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return (hidden @ params["head"]["kernel"] + params["head"]["bias"] - y) ** 2


def mlp_task(**changes):
    task = Task(
        init=lambda rng: mlp_params(),
        loss=lambda params, x, y, mask: Mean(mlp_errors(params, x, y), weight=mask),
        train_data=examples(50),
    )
    return dataclasses.replace(task, **changes)


def mlp_reference_loss(params, batch):
    return (mlp_errors(params, batch["x"], batch["y"]) * batch["mask"]).sum() / batch["mask"].sum()


def offset_task(train_data, **options):
    """The loss is w times the mean of x, from w = 1: the data dictates loss and gradient."""
    return Task(
        init=lambda rng: {"w": np.float32(1)},
        loss=lambda params, x: (params["w"] * x).mean(),
        train_data=train_data,
        **options,
    )


class StatefulNet(nnx.Module):
    """With running statistics and a random stream."""

    def __init__(self, rng):
        rngs = nnx.Rngs(rng)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(x)))


def stateful_task(**changes):
    task = Task(
        init=StatefulNet,
        loss=lambda model, x, y: ((model(x) - y) ** 2).mean(),
        train_data=examples(50),
        eval_data=examples(16, seed=1),
    )
    return dataclasses.replace(task, **changes)
