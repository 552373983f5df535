"""Writes checkpoint.tar.gz. Run it with Quadriga 0.1.0, which made leaves of Python floats."""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from quadriga.train import Task, fit

STEPS = 3
JOB = {"batch_size": 8, "resources": {"devices": 1}, "diagnostics_every": 0, "quiet": True}
X = np.sin(np.arange(24, dtype=np.float32)).reshape(8, 3)


class Net(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    temperature: float


def init(rng, temperature=2.0):
    norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
    return eqx.nn.make_with_state(Net)(norm, eqx.nn.Dropout(0.1), temperature)


def loss(pair, x, rng):
    model, state = pair
    out, state = jax.vmap(model.norm, (0, None), (0, None), "batch")(x, state)
    return jnp.mean((model.dropout(out, key=rng) / model.temperature - x) ** 2), {}, (None, state)


TASK = Task(init, loss, {"x": X}, optimizer=optax.sgd(0.5, momentum=0.9))

if __name__ == "__main__":
    folder = Path("/tmp/quadriga-0.1.0/equinox")
    shutil.rmtree(folder, ignore_errors=True)
    fit(TASK, steps=STEPS, checkpoints=folder, **JOB)
    shutil.make_archive(
        str(Path(__file__).with_name("checkpoint")), "gztar", folder, owner="root", group="root"
    )
    print("The next loss:", fit(TASK, steps=STEPS + 1, checkpoints=folder, **JOB).metrics["loss"])
