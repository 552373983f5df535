import dataclasses

import jax
import numpy as np
import pytest

from quadriga.lm import generate
from quadriga.train.parallel import local_copy
from tests.support.training import sampling_task
from tests.support.training.small_tasks import column, train

pytestmark = pytest.mark.slow


def on_eval(model, rng):
    return {"drawn": generate(model, [[5, 6]], rng, max_new_tokens=8).tokens.sum()}


def test_on_eval_samples_from_a_spread_model_what_it_would_from_a_whole_one(monkeypatch):
    monkeypatch.setattr(local_copy, "ONE_DEVICE_SHARE", 0)
    seen = []

    def keeping(model, rng):
        seen.append((model, rng))
        return on_eval(model, rng)

    task = dataclasses.replace(sampling_task.build(), eval_data=None, on_eval=keeping)
    result = train(task, steps=2, devices=2, parallelism={"tensor": 2})
    ((model, rng),) = seen
    assert not model.embed.embedding[...].is_fully_replicated
    assert result.metrics["eval/drawn"] == on_eval(jax.device_get(model), rng)["drawn"]
    assert np.isfinite(list(column(result, "loss").values())).all()
