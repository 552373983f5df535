import numpy as np
import pytest

from quadriga.train import Max, Mean, Min, Perplexity, Sum, Task
from quadriga.train.step.evaluation import eval_batches
from tests.support.training.small_tasks import SGD, column, offset_task, train


def counting_task(eval_data, **options):
    def loss(params, x):
        # Example i adds 1 to the i-th digit of a number in base 4.
        aux = {"seen": Sum(4.0**x), "max": Max(x + 1), "min": Min(x + 1), "exp": Perplexity(x)}
        return Mean(params["w"] * x, weight=x % 3), aux

    return Task(lambda rng: {"w": 1.0}, loss, {"x": np.ones(8)}, eval_data, **options)


def assert_counts_each_once(task, **keys):
    x = np.arange(10)
    metrics = train(task, steps=1, optimizer=SGD | {"learning_rate": 0}, **keys).metrics
    assert np.base_repr(round(metrics["eval/seen"]), 4) == "1" * 10
    assert metrics["eval/loss"] == pytest.approx(np.average(x, weights=x % 3))
    assert metrics["eval/exp"] == pytest.approx(np.exp(4.5))
    assert (metrics["eval/min"], metrics["eval/max"]) == (1, 10)


@pytest.mark.parametrize(
    "keys",
    [
        {"batch_size": 4, "devices": 4},
        {"batch_size": 8, "microbatch_size": 4, "devices": 3, "strategy": "pmap"},
        {"batch_size": 32, "devices": 2},
    ],
    ids=["spare devices", "a remainder", "less than a microbatch"],
)
def test_each_of_ten_examples_counts_once(keys):
    assert_counts_each_once(counting_task({"x": np.arange(10.0)}), **keys)


def test_eval_size_bounds_a_function():
    task = counting_task(lambda indices: {"x": np.float32(indices)}, eval_size=10)
    assert_counts_each_once(task, devices=2)


@pytest.mark.parametrize("collectives", [False, True])
def test_the_pieces_hold_each_microbatch_once(collectives):
    for examples, size, devices in np.ndindex(30, 4, 4):
        parts = eval_batches(examples + 1, size + 1, devices + 1, collectives=collectives)
        taken = [index for piece in parts for index in piece.microbatches]
        assert taken == list(range(examples // (size + 1) + 1))


def test_evaluation_follows_the_update_on_schedule_and_at_the_end():
    data = {"x": np.ones(8)}
    result = train(offset_task(data, eval_data=data), steps=7, eval_every=3)
    assert [line["step"] for line in result.history] == list(range(1, 8))
    assert column(result, "eval/loss") == pytest.approx({3: 0.7, 6: 0.4, 7: 0.3})
