import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.train import Task
from tests.support.training.small_tasks import (
    STRATEGIES,
    mlp_params,
    mlp_task,
    plan_for,
    trainer_for,
)

COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)[-(]")


@pytest.fixture(scope="module", params=STRATEGIES)
def trainer(request):
    def loss(params, batch):
        return params["python_float"] * mlp_task().loss(params, **batch).compute()

    task = mlp_task(init=lambda rng: mlp_params() | {"python_float": 1.0}, loss=loss)
    keys = {"batch_size": 16, "microbatch_size": 2, "optimizer": {"clip_norm": 1.0}, "ema": 0.9}
    return trainer_for(task, jax.devices()[:2], strategy=request.param, **keys)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration_seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def take_steps(trainer, steps):
    for batch in trainer.batches(steps):
        trainer.step(batch.result()).fetch_metrics()


def test_only_the_first_step_compiles(trainer, compilations):
    take_steps(trainer, range(1, 2))
    jax.jit(lambda: jnp.zeros(()))()
    assert compilations, "the listener hears nothing"
    compilations.clear()
    take_steps(trainer, range(2, 13))
    assert compilations == []


def test_a_step_reuses_the_buffers_of_the_state(trainer):
    before = jax.tree.leaves(trainer.state)
    take_steps(trainer, range(1, 2))
    assert all(leaf.is_deleted() for leaf in before)


def test_devices_exchange_gradients_once_and_outside_the_microbatch_loop(trainer):
    program = trainer.lower_ahead().compile().as_text()

    inner_computations, _, entry = program.partition("\nENTRY ")
    assert " while(" in program
    assert COLLECTIVE.findall(inner_computations) == []
    assert COLLECTIVE.findall(entry) == ["all-reduce"]


def test_flops_are_those_of_the_forward_and_backward_matmul_of_the_whole_batch():
    task = Task(
        init=lambda rng: {"w": np.ones((256, 128), np.float32)},
        loss=lambda params, x: ((x @ params["w"]) ** 2).mean(),
        train_data={"x": np.ones((64, 256), np.float32)},
    )
    flops = plan_for(task, batch_size=64, microbatch_size=16, devices=2)[0].flops_per_step
    assert flops == pytest.approx(2 * (2 * 64 * 256 * 128), rel=0.02)
