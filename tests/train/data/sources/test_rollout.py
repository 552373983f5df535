"""Data that is made with the model: a Rollout, and a data function that takes `model`."""

import contextlib
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.train import Mixture, Rollout, Task, TaskError
from quadriga.train.core.arithmetic import job_arithmetic
from quadriga.train.core.gang import Gang
from quadriga.train.reporting.reporter import Reporter
from quadriga.train.run.assignment import Attempt
from quadriga.train.run.attempt import run_attempt
from quadriga.train.run.stop_request import StopRequest
from quadriga.v1.trainer_pb2 import PHASE_PREPARING
from quadriga.wire.jobs.spec import parse_spec
from tests.support.training.small_tasks import column, job, plan_for, train, trainer_for

BLANK = {"x": np.zeros(4, np.float32), "y": np.zeros(3, np.float32)}
FSDP = {"strategy": "fsdp"}
BASE = np.arange(16, dtype=np.float32).reshape(4, 4) / 16


def predict(model, x):
    return x @ model["base"] @ model["w"] + model["odd"]


def made(model, indices, rngs, reseed):
    """The targets lie beside the model's own predictions, so stale weights change the loss."""
    x = np.asarray(jax.vmap(lambda key: jax.random.normal(key, (4,)))(rngs))
    offsets = []
    for row, index in enumerate(indices):
        reseed(row)
        offsets.append([index / 10 + np.random.random()])
    return {"x": x, "y": 0.5 * predict(jax.device_get(model), x) + np.float32(offsets)}


def task_with(train_data, **options):
    return Task(
        init=lambda rng: {"base": BASE, "w": jnp.ones((4, 3)), "odd": jnp.ones(3)},
        loss=lambda model, x, y: ((predict(model, x) - y) ** 2).mean(),
        train_data=train_data,
        freeze=["base"],
        **options,
    )


def rollout_task(function=made):
    return task_with(
        Rollout(function, 24, blank=BLANK), eval_data=Rollout(function, 71, blank=BLANK)
    )


@pytest.fixture(scope="module")
def alone():
    calls = []

    def recorded(model, indices, rngs, step, reseed):
        batch = made(model, indices, rngs, reseed)
        calls.append(
            (step, indices.tolist(), jax.tree.map(np.array, model), batch, job_arithmetic())
        )
        return batch

    result = train(rollout_task(recorded), steps=3, microbatch_size=2, precision="float32")
    return result, calls[1:]  # The first is repeated, as it turns out to draw from NumPy.


def test_a_step_trains_on_what_one_call_made_with_the_newest_weights(alone):
    result, calls = alone
    assert [(step, len(own)) for step, own, *_ in calls[:3]] == [(1, 8), (2, 8), (3, 8)]
    assert sorted(index for _, own, *_ in calls[:3] for index in own) == list(range(24))
    for step, _, model, batch, arithmetic in calls[:3]:
        loss = ((predict(model, batch["x"]) - batch["y"]) ** 2).mean()
        assert column(result, "loss")[step] == pytest.approx(loss, rel=1e-5)
        assert arithmetic == ("float32", False)
    assert len(np.unique([batch["x"] for *_, batch, _ in calls[:3]])) == 3 * 8 * 4


def test_evaluation_makes_many_examples_at_once_and_counts_each_once(alone):
    result, calls = alone
    assert [own for _, own, *_ in calls[-2:]] == [list(range(64)), list(range(64, 71))]
    errors = [(predict(result.model, batch["x"]) - batch["y"]) ** 2 for *_, batch, _ in calls[-2:]]
    assert result.metrics["eval/loss"] == pytest.approx(np.concatenate(errors).mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"devices": 2, "microbatch_size": 4},
        {"devices": 3, "microbatch_size": 2, "strategy": "pmap"},
        {"devices": 2, "parallelism": FSDP},
        {"devices": 4, "parallelism": FSDP | {"tensor": 2, "tensor_rules": {"w": 0}}},
    ],
)
def test_every_strategy_and_microbatch_size_gets_the_same_examples(alone, keys):
    result = train(rollout_task(), steps=3, **keys)
    assert column(result, "loss") == pytest.approx(column(alone[0], "loss"), rel=1e-5)
    assert result.metrics["eval/loss"] == pytest.approx(alone[0].metrics["eval/loss"], rel=1e-5)


@pytest.mark.slow
def test_a_stop_interrupts_it_and_the_resumed_job_makes_the_same_examples(alone, tmp_path):
    def stuck(model, indices, rngs, step, reseed):
        if step == 3:
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()
        return made(model, indices, rngs, reseed)

    assert "step-00000002" in train(rollout_task(stuck), steps=3, checkpoints=tmp_path).checkpoint
    resumed = train(rollout_task(), steps=3, checkpoints=tmp_path)
    assert column(resumed, "loss") == pytest.approx(column(alone[0], "loss"), rel=1e-5)


@pytest.mark.slow
def test_every_call_has_the_time_limit_of_a_start():
    events, phases = [], []

    def note_phase(indices):
        phases.append([event.progress.phase for event in events if event.HasField("progress")][-1])
        return [BLANK] * len(indices)

    task = task_with(
        Rollout(note_phase, blank=BLANK), eval_data=Rollout(note_phase, 72, blank=BLANK)
    )
    spec = parse_spec({"task": "task.py:build"} | job(eval_every=2))
    with contextlib.closing(StopRequest(signal.SIGTERM)) as stop:
        gang, reporter = Gang(jax.devices()[:1]), Reporter(events.append)
        run_attempt(task, spec, Attempt(1, None), gang, reporter, stop)
    assert phases == [PHASE_PREPARING] * (4 + 2 * 2)
    assert not any("data" in event.progress.seconds_spent for event in events)


def buffers(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def test_under_fsdp_it_borrows_the_shards_themselves_and_a_narrow_base_stays_narrow():
    seen = {}

    def keep(model, indices):
        seen.update(model)
        return [BLANK] * len(indices)

    task = task_with(Rollout(keep, blank=BLANK))
    trainer = trainer_for(task, jax.devices()[:2], parallelism=FSDP)
    state = trainer.state.model
    state["base"] = state["base"].astype(jnp.bfloat16)
    assert not seen
    next(trainer.batches(range(1, 2))).result()
    for name in ("base", "w"):
        assert not seen[name].is_fully_replicated
        assert buffers(seen[name]) == buffers(state[name])
    assert state["odd"].shape == (4,)
    np.testing.assert_array_equal(seen["odd"], np.ones(3))


@pytest.mark.slow
def test_a_data_function_gets_a_whole_copy_under_fsdp_and_the_frozen_part_only_once():
    models = {}

    def data(model, indices, step):
        models[step] = model
        x = np.float32(np.sin(np.outer(indices, [1, 2, 3, 4])))
        return {"x": x, "y": 0.5 * predict(model, x)}

    expected = column(train(task_with(data), microbatch_size=2), "loss")
    result = train(task_with(data), microbatch_size=2, devices=2, parallelism=FSDP)
    assert column(result, "loss") == pytest.approx(expected, rel=1e-5)
    assert models[2]["base"] is models[4]["base"]
    assert (models[2]["w"] != models[4]["w"]).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Rollout(lambda model, rng: None, blank=BLANK), "parameter 'rng' .* 'rngs'"),
        (Rollout(made, [1, 2], blank=BLANK), r"has the size \[1, 2\]"),
        (Mixture({"a": Rollout(made, blank=BLANK)}, {"a": 1}), "has a Rollout as 'a'"),
    ],
)
def test_a_mistake_is_named(data, message):
    with pytest.raises(TaskError, match=message):
        plan_for(task_with(data))
