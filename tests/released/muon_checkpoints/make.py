"""Wrote the archives beside it. Run it with Quadriga 0.1.0 on the path, to write them again."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from quadriga.train import Task, fit

STEPS = 4
JOB = {
    "batch_size": 8,
    "microbatch_size": 2,
    "optimizer": {"name": "muon", "learning_rate": 0.02, "weight_decay": 0.1},
    "ema": 0.9,
    "diagnostics_every": 0,
}
LAYOUTS = {
    "plain": {"resources": {"devices": 1}},
    "fsdp": {"resources": {"devices": 2}, "parallelism": {"strategy": "fsdp"}},
}
X, Y = np.random.default_rng(0).normal(size=(2, 8, 3, 4)).astype(np.float32)


class Net(nnx.Module):
    """Version 0.1.0 gave `stretch`, a stack of scales, to Muon, and the matrix `b` to Adam."""

    def __init__(self, rng):
        rngs = nnx.Rngs(rng)
        self.attend = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.stretch = nnx.Param(jnp.ones((2, 4)))
        self.mix = nnx.Param(rngs.normal((2, 4, 4)) / 2)
        self.b = nnx.Param(rngs.normal((4, 4)) / 2)

    def __call__(self, x):
        def layer(x, own):
            stretch, mix = own
            return x + jnp.tanh((jax.nn.standardize(x) * stretch) @ mix), None

        x, _ = jax.lax.scan(layer, self.attend(x), (self.stretch[...], self.mix[...]))
        return x @ self.b[...]


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


TASK = Task(Net, loss, {"x": X, "y": Y}, {"x": X, "y": Y})

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    for name, layout in LAYOUTS.items():
        folder = Path("/tmp/quadriga-0.1.0/muon") / name
        shutil.rmtree(folder, ignore_errors=True)
        fit(TASK, steps=STEPS, checkpoints=folder, **JOB, **layout)
        archive = str(Path(__file__).with_name(name))
        shutil.make_archive(archive, "gztar", folder, owner="root", group="root")
