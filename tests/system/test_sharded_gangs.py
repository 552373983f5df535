"""Every strategy over two hosts of two devices, against a plain single-device loop."""

import jax
import numpy as np
import optax
import pytest

from quadriga.lm import build
from quadriga.train import fit, load_model, load_params
from tests.support.lora_base import save_base
from tests.support.python_path import importing_from
from tests.support.service.cluster import Cluster
from tests.support.training import ragged_task, reference, sampling_task
from tests.support.training.small_tasks import examples, mlp_params, mlp_reference_loss
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

TASK_FILE = """
import jax.numpy as jnp
import os
import jax
import numpy as np
from quadriga.train.core import gang
from tests.support.training import ragged_task
from tests.support.training.small_tasks import examples, mlp_params, mlp_task

gang.BROADCAST_BYTES = 16

def drawn(rng):
    return jax.tree.map(lambda like: jax.random.normal(rng, like.shape), mlp_params())

INITS = {
    "fixed": lambda rng: mlp_params(),
    "drawn": drawn,
    "by rank": lambda rng: jax.tree.map(lambda x: x + jax.process_index(), mlp_params()),
    "unseeded": lambda rng: drawn(jax.random.key(os.getpid())),
}

def build(init="fixed"):
    return mlp_task(init=INITS[init], eval_data=examples(11, seed=1))

def sampling():
    from tests.support.training import sampling_task
    return sampling_task.build()

def ragged():
    return ragged_task.build()

def mixed():
    return ragged_task.build_mixed()

def precomputed():
    from quadriga.train import Collect, Precomputed, Task

    def loss(w, batch):
        y = batch["x"] @ w
        return ((y - batch["first"] - 1) ** 2).mean(), {"first": Collect(y)}

    data = Precomputed({"x": np.eye(10, dtype="f"), "first": np.zeros(10, "f")}, "first", "")
    return Task(init=lambda rng: jnp.arange(10.0), loss=loss, train_data=data)

def wide():
    return mlp_task(
        init=lambda rng: jnp.zeros((2048, 2048)),
        loss=lambda w, x: (w * jnp.arange(2048)).mean(axis=1).sum(),
    )
"""
FSDP = {"strategy": "fsdp"}
STRATEGIES = {
    "shard_map": {},
    "pmap": {"strategy": "pmap"},
    "fsdp": FSDP,
    "fsdp within hosts": FSDP | {"within_host": True},
    "tensor": {"tensor": 2},
    "tensor across hosts": {"tensor": 4},
    "fsdp and tensor": FSDP | {"tensor": 2},
}
SGD = {"name": "sgd", "learning_rate": 0.1, "clip_norm": 0.5}
MUON = {"name": "muon", "learning_rate": 0.05, "clip_norm": 0.5}


@pytest.fixture(scope="module")
def run(tmp_path_factory, compile_cache, pytestconfig):
    folder = tmp_path_factory.mktemp("job")
    (folder / "task.py").write_text(TASK_FILE)
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        for host in "ab":
            env = importing_from(pytestconfig.rootpath)
            cluster.start_worker(host, "--compile-cache", compile_cache, env=env)
        wait_until(lambda: len(cluster.client.workers()) == 2, "both workers")

        def run(state="SUCCEEDED", **keys):
            # Five microbatches leave spare slots, and under fsdp a whole host without work.
            shape = {"steps": 4, "batch_size": 10, "microbatch_size": 2}
            placed = {"resources": {"devices": 4}, "retries": {"failures": 0}}
            job = cluster.client.submit({"task": "task.py:build"} | shape | placed | keys, folder)
            status = job.wait(timeout=300)
            assert status.state == state, status.error
            assert len(status.attempts[-1].workers) == 2
            return status, job.metrics()

        yield run


def assert_matches(status, history, optimizer, tolerance):
    clipped = optax.chain(optax.clip_by_global_norm(0.5), optimizer)
    batches = reference.shuffled_batches(examples(50), 10)
    wanted = reference.train(mlp_params(), mlp_reference_loss, batches, 4, optimizer=clipped)
    assert any(line["clipped"] for line in history)
    reference.assert_history_matches(history, wanted.history, tolerance)
    reference.assert_params_match(load_params(status.checkpoint), wanted.params, tolerance)
    held_out = float(mlp_reference_loss(wanted.params, examples(11, seed=1)))
    assert status.metrics["eval/loss"] == pytest.approx(held_out, rel=tolerance)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sgd_with_clipping(run, strategy):
    assert_matches(*run(parallelism=STRATEGIES[strategy], optimizer=SGD), optax.sgd(0.1), 1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_muon(run, strategy):
    axes = jax.tree.map(lambda _: None, mlp_params())
    axes["hidden"]["kernel"] = optax.contrib.MuonDimensionNumbers()
    muon = optax.contrib.muon(0.05, adam_learning_rate=0.02, muon_weight_dimension_numbers=axes)
    assert_matches(*run(parallelism=STRATEGIES[strategy], optimizer=MUON), muon, 1e-4)


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_hosts_agree_on_each_steps_length_while_they_save(run, strategy):
    keys = {"optimizer": SGD | {"clip_norm": None}, "steps": 8, "checkpoint": {"every": 2}}
    status, history = run(task="task.py:ragged", parallelism=STRATEGIES[strategy], **keys)
    wanted, held_out = ragged_task.by_hand(10, 8)
    reference.assert_history_matches(history, wanted.history)
    assert status.metrics["eval/loss"] == pytest.approx(held_out, rel=1e-5)


def test_ragged_streams_and_arrays_mix_and_fine_tune_as_on_one_device(run):
    keys = {"steps": 8, "checkpoint": {"every": 3}}
    status, history = run(task="task.py:mixed", parallelism=STRATEGIES["tensor"], **keys)
    alone = fit(ragged_task.build_mixed(), steps=8, batch_size=10, resources={"devices": 1})
    for name in ("loss", "padded_length"):
        expected = [line[name] for line in alone.history]
        assert [line[name] for line in history] == pytest.approx(expected, rel=1e-5)
    assert status.metrics["eval/loss"] == pytest.approx(alone.metrics["eval/loss"], rel=1e-5)


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_hosts_precompute_alike_when_their_programs_are_in_the_cache(run, strategy):
    for _ in range(2):
        _, history = run(task="task.py:precomputed", parallelism=STRATEGIES[strategy], steps=1)
        assert history[0]["loss"] == pytest.approx(1)


def test_lora_on_a_sharded_base_trains_and_saves_as_on_one_device(run, tmp_path):
    (text := tmp_path / "text.txt").write_text("one for the money, two for the show\n" * 40)
    args = {"data": str(text), "pretrained": save_base(tmp_path / "base"), "lora": {"rank": 2}}
    status, _ = run(task="lm", args=args, parallelism=STRATEGIES["fsdp and tensor"], optimizer=SGD)
    task = build(**args)
    alone = fit(task, steps=4, batch_size=10, optimizer=SGD, resources={"devices": 1})
    for name in ("loss", "grad_norm", "eval/loss"):
        assert status.metrics[name] == pytest.approx(alone.metrics[name], rel=1e-4)
    reference.assert_params_match(load_model(status.checkpoint, task), alone.model, 1e-4)


def test_hosts_make_their_parts_of_an_init_that_draws_from_its_key(run):
    _, history = run(parallelism=FSDP, optimizer=SGD, args={"init": "drawn"})
    params = jax.tree.map(lambda x: jax.random.normal(jax.random.key(0), x.shape), mlp_params())
    batches = reference.shuffled_batches(examples(50), 10)
    wanted = reference.train(params, mlp_reference_loss, batches, 1)
    assert history[0]["loss"] == pytest.approx(wanted.history[0]["loss"], rel=1e-5)


def test_arrays_from_init_that_differ_between_hosts_become_the_leaders(run):
    result = run(parallelism=FSDP, optimizer=SGD, args={"init": "by rank"})
    assert_matches(*result, optax.sgd(0.1), 1e-5)


def test_a_seed_that_differs_between_hosts_is_refused_since_their_copies_would(run):
    status, _ = run("FAILED", parallelism={"tensor": 2}, args={"init": "unseeded"})
    assert "init draws a different seed" in status.error


def test_gradients_of_many_megabytes_arrive_whole(run):
    status, _ = run(task="task.py:wide", parallelism=FSDP, optimizer={"name": "sgd"}, steps=8)
    (found,) = load_params(status.checkpoint).values()
    wanted = np.broadcast_to(-8 * 1e-3 * np.arange(2048) / 2048, found.shape)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.fixture(scope="module")
def sampled_alone():
    keys = {"steps": 4, "batch_size": 10, "optimizer": SGD, "resources": {"devices": 1}}
    return fit(sampling_task.build(), quiet=True, **keys)


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_hosts_that_sample_from_the_model_get_what_one_device_does(run, sampled_alone, strategy):
    _, history = run(task="task.py:sampling", parallelism=STRATEGIES[strategy], optimizer=SGD)
    for found, expected in zip(history, sampled_alone.history, strict=True):
        for name in {"loss", "id", "eval/loss", "eval/id"} & expected.keys():
            assert found[name] == pytest.approx(expected[name], rel=1e-4)
