import itertools

import jax
import numpy as np
import pytest

from quadriga.train import Mean, Task, TrainingError, load_params
from quadriga.train.planning.gradient_stats import SPIKE_WINDOW, spikes
from tests.support.training import reference
from tests.support.training.small_tasks import (
    SGD,
    STRATEGIES,
    column,
    examples,
    mlp_params,
    mlp_reference_loss,
    mlp_task,
    offset_task,
    stateful_task,
    train,
)

STANDING_STILL = SGD | {"learning_rate": 0.0}


def ones_except(last_example_by_step):
    def data(step, indices):
        return {"x": np.where(indices % 8 == 7, last_example_by_step.get(step, 1.0), 1.0)}

    return data


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_step_that_is_non_finite_on_one_device_is_skipped_on_all(strategy):
    task = offset_task(ones_except({2: np.nan, 4: np.inf}))
    result = train(task, steps=6, devices=4, strategy=strategy, bad_steps={"max_in_a_row": 2})
    assert column(result, "skipped") == {2: 1, 4: 1}
    assert result.history[-1]["loss"] == pytest.approx(0.7)
    assert [event.partition(":")[0] for event in result.events] == [
        "Step 2 was skipped",
        "Step 4 was skipped",
    ]


def test_a_skipped_step_leaves_no_trace_in_the_optimizer_statistics_or_average(tmp_path):
    def data(step):
        rows = examples(8)
        return rows | {"x": rows["x"] * (np.nan if step == 2 and is_poisoned else 1)}

    def loss(model, x, y):
        return ((model.head(model.norm(x)) - y) ** 2).mean()

    task, saved = stateful_task(train_data=data, loss=loss, eval_data=None), []
    for is_poisoned in (False, True):
        folder = tmp_path / str(is_poisoned)
        train(task, steps=3 + is_poisoned, optimizer={}, ema=0.5, checkpoints=folder)
        saved.append([load_params(folder), load_params(folder, ema=True)])
    np.testing.assert_equal(*saved)


def test_twenty_non_finite_steps_in_a_row_fail_the_job_and_none_is_applied(tmp_path):
    task = offset_task(ones_except(dict.fromkeys(range(3, 99), np.nan)))
    keys = {"bad_steps": {"max_in_a_row": 20}, "checkpoint": {"every": 10}}
    with pytest.raises(TrainingError, match=r"Steps 3 to 22 .* non-finite gradient in w\b"):
        train(task, steps=40, checkpoints=tmp_path, **keys)
    assert load_params(tmp_path)["w"] == pytest.approx(0.8)


def test_a_batch_without_weight_is_skipped_and_is_no_error():
    def data(step):
        return examples(8) | {"mask": np.full((8, 2), step != 2)}

    result = train(mlp_task(train_data=data), bad_steps={"max_in_a_row": 1})
    assert column(result, "skipped") == {2: 1}
    assert result.events == []


@pytest.mark.parametrize("skip", [False, True])
def test_a_spike_is_an_event_and_is_skipped_on_request(skip):
    keys = {"optimizer": SGD | {"learning_rate": 0.001}, "bad_steps": {"skip_spikes": skip}}
    result = train(offset_task(ones_except({25: 793.0})), steps=30, **keys)
    action = "; its update was skipped" * skip
    assert result.events == [
        f"The loss spiked to 97.6 at step 25{action}.",
        f"The gradient norm spiked to 100 at step 25, most in w{action}.",
    ]
    assert column(result, "skipped") == ({25: 1} if skip else {})
    assert result.model["w"] == pytest.approx(0.971 if skip else 0.871, abs=1e-5)


def test_skipping_spikes_does_not_stall_a_job_whose_loss_rises_for_good():
    task = offset_task(ones_except(dict.fromkeys(range(25, 99), 793.0)))
    result = train(task, steps=40, optimizer=STANDING_STILL, bad_steps={"skip_spikes": True})
    assert list(column(result, "skipped")) == [25, 26, 27]


def test_ordinary_noise_is_no_spike():
    series = np.float32(np.random.default_rng(0).normal(1, 0.2, (2, 5000)))
    windows = np.lib.stride_tricks.sliding_window_view(series, SPIKE_WINDOW + 1, axis=1)
    assert not jax.vmap(spikes, 1)(windows[..., :-1], windows[..., -1]).any()


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (0, 6)])
def test_the_noise_scale_comes_within_a_tenth_of_the_known_answer(shortest, longest):
    # Each token's gradient is w - x, with a variance of 16 * 2² and a mean of squared norm 1.
    def data(step, indices):
        rng = np.random.default_rng(indices[0])
        lengths = rng.integers(shortest, longest + 1, (len(indices), 1))
        return {"x": rng.normal(0, 2, (len(indices), 6, 16)), "mask": np.arange(6) < lengths}

    task = Task(
        init=lambda rng: {"w": np.full(16, 0.25, np.float32)},
        loss=lambda params, x, mask: Mean(((params["w"] - x) ** 2).sum(-1) / 2, weight=mask),
        train_data=data,
    )
    keys = {"batch_size": 128, "microbatch_size": 16, "devices": 3, "optimizer": STANDING_STILL}
    tokens_per_example = (shortest + longest) / 2
    found = train(task, steps=300, **keys).metrics["grad_noise_scale"]
    assert found == pytest.approx(64 / tokens_per_example, rel=0.1)


def test_one_microbatch_gives_no_noise_scale():
    assert "grad_noise_scale" not in train(offset_task({"x": np.arange(9.0)})).metrics


def test_parameter_norms_and_update_ratios_come_on_schedule_and_match_a_plain_loop():
    result = train(mlp_task(), steps=7, diagnostics_every=3, devices=2)
    batches = reference.shuffled_batches(examples(50), 8)
    trajectory = reference.train(mlp_params(), mlp_reference_loss, batches, 7).trajectory

    for line, (before, after) in zip(result.history, itertools.pairwise(trajectory), strict=True):
        expected = reference.norms(after, "param_norm")
        moved = reference.norms(jax.tree.map(np.subtract, after, before), "moved")
        for layer in ("hidden", "head"):
            ratio = moved[f"moved/{layer}"] / expected[f"param_norm/{layer}"]
            expected[f"update_ratio/{layer}"] = ratio
        found = {name: line[name] for name in expected if name in line}
        assert found == pytest.approx(expected if line["step"] in (3, 6) else {}, rel=1e-4)


def test_without_diagnostics_the_training_is_the_same_and_only_the_basics_are_reported():
    result = train(mlp_task(), steps=10, diagnostics_every=0, microbatch_size=2)
    basics = {"step", "time", "loss", "grad_norm", "learning_rate", "data_wait_seconds"}
    assert result.metrics.keys() == basics
    batches = reference.shuffled_batches(examples(50), 8)
    expected = reference.train(mlp_params(), mlp_reference_loss, batches, 10)
    reference.assert_params_match(result.model, expected.params)
