"""`deterministic: true` gives the same bits on any number of devices."""

import hashlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from quadriga.train import Max, Task, fit
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.step.accumulate import Accumulator
from quadriga.train.step.deterministic import sum_branch, sum_branches

pytestmark = pytest.mark.usefixtures("optimized")


class Net(nnx.Module):
    """Has what once differed: softmax attention, and weight gradients over hundreds of rows."""

    def __init__(self, rngs):
        self.up = nnx.Linear(16, 512, rngs=rngs)
        self.down = nnx.Linear(512, 128, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        h = self.norm(self.down(jax.nn.gelu(self.up(x.reshape(-1, 16))))).reshape(-1, 64, 128)
        return self.head(self.dropout(jax.nn.softmax(h @ h.mT / 128) @ h).mean(1))


def loss(model, x, y):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(x), y)
    return losses.mean(), {"worst": Max(losses)}


def bits(devices, strategy="shard_map"):
    random = np.random.default_rng(0)
    data = {"x": random.normal(size=(50, 64, 16)), "y": random.integers(10, size=50)}
    result = fit(
        Task(lambda rng: Net(nnx.Rngs(rng)), loss, data, eval_data=data, eval_size=10),
        steps=200,
        batch_size=12,
        microbatch_size=3,
        deterministic=True,
        optimizer={"clip_norm": 1.0, "weight_decay": 0.1},
        parallelism={"strategy": strategy},
        resources={"devices": devices},
        quiet=True,
    )
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    state = nnx.state(result.model, nnx.Any(nnx.Param, nnx.BatchStat))
    digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(state)))
    for line in result.history:
        measured = {k: v for k, v in line.items() if k not in ("time", "data_wait_seconds")}
        digest.update(repr(measured).encode())
    return digest.hexdigest()


@pytest.fixture(scope="module")
def bits_on_one_device():
    """From a process with a single device, whose XLA may have fewer threads than this one's."""
    code = f"import runpy; print(runpy.run_path({__file__!r})['bits'](1))"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.parametrize(("devices", "strategy"), [(2, "pmap"), (3, "shard_map"), (4, "shard_map")])
def test_two_hundred_steps_end_with_the_same_bits(bits_on_one_device, devices, strategy):
    assert bits(devices, strategy) == bits_on_one_device


def unit(w):
    return w / jnp.sqrt((w * w).sum())


CALLS = {
    "muon": lambda w: w,
    "jit": lambda w: w / jnp.linalg.norm(w),
    "constant": jax.jit(lambda w: unit(w) * (jnp.asarray(np.arange(3.0)) ** 2).mean()),
    "unrolled": lambda w: jax.lax.scan(lambda c, _: (unit(c), None), w, length=2, unroll=True)[0],
}


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.parametrize("kind", CALLS)
def test_a_call_that_sums_a_transposed_argument_gives_the_same_bits(kind):
    random = np.random.default_rng(0)
    shapes = {"first": (16, 512), "tall": (512, 128), "last": (128, 4)}
    weights = {name: np.float32(random.normal(size=shape) / 8) for name, shape in shapes.items()}

    def loss(model, x):
        hidden = jnp.tanh(x @ model["first"]) @ CALLS[kind](model["tall"].T).T
        return ((jnp.tanh(hidden) @ model["last"] - 0.3) ** 2).mean()

    task = Task(lambda rng: weights, loss, {"x": random.normal(size=(48, 16))})
    keys = {"steps": 12, "batch_size": 12, "microbatch_size": 3, "deterministic": True}
    keys["optimizer"] = {"name": "muon" if kind == "muon" else "adamw"}
    one, two = (fit(task, resources={"devices": n}, quiet=True, **keys).model for n in (1, 2))
    np.testing.assert_equal(jax.device_get(one), jax.device_get(two))


def pairwise(values):
    while len(values) > 1:
        values = [sum(values[i + 1 : i + 2], values[i]) for i in range(0, len(values), 2)]
    return values[0]


@pytest.mark.parametrize(("microbatches", "devices"), [(1, 2), (7, 1), (7, 3), (11, 2), (13, 4)])
def test_the_sum_follows_one_tree(microbatches, devices):
    random = np.random.default_rng(microbatches)
    shape = (microbatches, 101)
    grads = (random.normal(size=shape) * 10.0 ** random.integers(-4, 4, shape)).astype(np.float32)
    microbatching = Microbatching(1, microbatches, devices, deterministic=True)

    def on_device(first):
        def contribution(i):
            return Accumulator({"w": jnp.asarray(grads)[first + i]}, {}, {})

        per_device = jnp.clip(microbatches - first, 0, microbatching.per_device)
        branch = sum_branch(contribution, per_device, microbatching.per_device)
        return sum_branches(branch, devices, "data").grads["w"]

    sums = jax.pmap(on_device, "data")(
        np.arange(devices, dtype=np.int32) * microbatching.per_device
    )
    np.testing.assert_array_equal(sums, [pairwise(list(grads))] * devices)
