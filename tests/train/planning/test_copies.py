"""Leaves that keep the model that a job began with."""

import numpy as np
import pytest

from quadriga.train import Task, TaskError, load_params
from tests.support.training.small_tasks import offset_task, plan_for, train

ONES = {"x": np.ones(8)}


def anchored(**changes):
    def loss(params, x):
        return (params["w"] * x).mean() + (params["w"] - params["first"]) ** 2

    first = {"w": np.float32(1), "first": np.float32(1)}
    return Task(lambda rng: first, loss, ONES, **{"copies": {"first": "w"}} | changes)


def test_a_copy_starts_as_the_given_weights_and_outlasts_a_resume(tmp_path):
    train(anchored(weights=lambda: {"w": np.float32(5)}), steps=1, checkpoints=tmp_path)
    resumed = train(anchored(weights=lambda: {"w": np.float32(9)}), steps=2, checkpoints=tmp_path)
    assert load_params(resumed.checkpoint) == pytest.approx({"w": 4.82, "first": 5})

    again = train(anchored(), steps=1, init_from=resumed.checkpoint)
    assert again.model == pytest.approx({"w": 4.72, "first": 4.82})
    without = train(offset_task(ONES), steps=1, init_from=resumed.checkpoint)
    assert without.model == pytest.approx({"w": 4.72})


def test_a_copy_of_a_leaf_that_the_model_lacks_is_refused():
    with pytest.raises(TaskError, match="copies names 'v', which the model lacks"):
        plan_for(anchored(copies={"first": "v"}))
