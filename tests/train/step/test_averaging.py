import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from quadriga.train import Task, load_params
from quadriga.train.planning.hyperparameters import hyperparameters_of, pack, unpack
from quadriga.train.step.update import newest_share
from quadriga.wire.jobs.spec import JobSpec
from tests.support.training import reference
from tests.support.training.small_tasks import (
    StatefulNet,
    examples,
    offset_task,
    stateful_task,
    train,
)

QUIET = {"diagnostics_every": 0}


def optax_average(values, decay):
    ema = optax.ema(decay, debias=True)
    state = ema.init(values[0])
    for value in values:
        average, state = ema.update(value, state)
    return float(average)


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.999, 0.999999])
def test_the_newest_value_has_its_exponential_weight_among_the_values_so_far(decay):
    counts = np.array([1, 2, 3, 500, 100_000])
    expected = [1 / np.sum(decay ** np.arange(count, dtype=float)) for count in counts]
    hyper = unpack(pack(hyperparameters_of(JobSpec(task="lm", batch_size=1, ema=decay))))
    np.testing.assert_allclose(newest_share(hyper, counts), expected, rtol=1e-6)


def test_a_slow_average_over_few_steps_has_nothing_of_the_initial_weights(tmp_path):
    data = {"x": np.zeros(8, np.float32)}
    task = Task(
        lambda rng: {"w": np.float32(4)}, lambda p, x: ((p["w"] - x) ** 2).mean(), data, data
    )
    result = train(task, steps=500, ema=0.999, checkpoints=tmp_path, **QUIET)
    average = optax_average([np.float32(4 * 0.8**step) for step in range(1, 501)], 0.999)
    assert load_params(tmp_path, ema=True)["w"] == pytest.approx(average, rel=1e-4)
    assert result.metrics["eval/loss"] == pytest.approx(average**2, rel=1e-3)
    assert result.metrics["eval/loss"] < 1e-3


def test_skipped_steps_do_not_count_also_across_a_resume(tmp_path):
    def batch(step, indices):
        return {"x": np.full(len(indices), np.nan if step in (1, 3) else 1, np.float32)}

    keys = {"ema": 0.9, **QUIET}
    train(offset_task(batch), steps=4, checkpoints=tmp_path / "resumed", **keys)
    for folder in ("resumed", "whole"):
        train(offset_task(batch), steps=6, checkpoints=tmp_path / folder, **keys)
    resumed, whole = (load_params(tmp_path / f, ema=True)["w"] for f in ("resumed", "whole"))
    assert resumed == whole == pytest.approx(optax_average(np.float32([0.9, 0.8, 0.7, 0.6]), 0.9))


def test_bfloat16_weights_are_averaged_in_float32_after_after_update_and_evaluated_narrow(tmp_path):
    def loss(params, x):
        assert params["w"].dtype == jnp.bfloat16
        return (params["w"] * x).mean()

    data = {"x": np.ones(8, np.float32)}
    clamp = {"after_update": lambda params, step: {"w": jnp.maximum(params["w"], 0.625)}}
    task = Task(lambda rng: {"w": jnp.bfloat16(1)}, loss, data, data, **clamp)
    sgd = {"name": "sgd", "learning_rate": 0.125}
    result = train(task, ema=0.999, optimizer=sgd, checkpoints=tmp_path, **QUIET)
    average = optax_average(np.float32([0.875, 0.75, 0.625, 0.625]), 0.999)
    assert load_params(tmp_path, ema=True)["w"] == pytest.approx(average, rel=1e-4)
    assert result.metrics["eval/loss"] == jnp.bfloat16(average)


def test_the_averaged_model_that_loads_is_the_one_evaluated_with_its_statistics(tmp_path):
    result = train(stateful_task(), ema=0.9, checkpoints=tmp_path, **QUIET)
    averaged, last = load_params(tmp_path, ema=True), load_params(tmp_path)
    reference.assert_params_match(averaged["norm"], {n: last["norm"][n] for n in ("mean", "var")})
    assert not np.allclose(averaged["head"]["kernel"], last["head"]["kernel"])
    model, held_out = StatefulNet(jax.random.key(0)), examples(16, seed=1)
    nnx.update(model, averaged)
    model.eval()
    expected = ((model(held_out["x"]) - held_out["y"]) ** 2).mean()
    assert result.metrics["eval/loss"] == pytest.approx(float(expected), rel=1e-5)
