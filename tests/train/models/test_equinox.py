"""Equinox models: their Python numbers, modes and state."""

import dataclasses
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from quadriga.train import Task, TaskError, load_params
from quadriga.train.core.tree_paths import named_leaves
from quadriga.train.models.layout import ModelLayout
from quadriga.train.run import lint
from tests.support.training.reference import (
    assert_history_matches,
    assert_params_match,
    shuffled_batches,
)
from tests.support.training.small_tasks import examples, plan_for, train
from tests.support.training.stateful_reference import train_with_state

KEY = jax.random.key(0)
DATA = examples(24)


class Net(eqx.Module):
    hidden: eqx.nn.SpectralNorm
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    order: jax.Array
    temperatures: tuple[float, float] = (2.0, 0.5)
    repeats: int = 2

    def __init__(self, key):
        self.hidden = eqx.nn.SpectralNorm(eqx.nn.Linear(3, 4, key=key), "weight", key=key)
        self.norm = eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="ema")
        self.dropout = eqx.nn.Dropout(0.25)
        self.order = jnp.array([3, 0])

    def __call__(self, x, key, state):
        x, own = self.hidden(x, state.substate(self.hidden))
        x, state = self.norm(x, state.update(own))
        for _ in range(self.repeats):
            x = jnp.tanh(x / max(self.temperatures))
        return self.dropout(x, key=key)[self.order], state


init = eqx.nn.make_with_state(Net)


def loss(pair, x, y, rng):
    model, state = pair
    on_batch = jax.vmap(model, (0, 0, None), (0, None), "batch")
    predicted, state = on_batch(x, jax.random.split(rng, len(x)), state)
    return jnp.mean((predicted - y) ** 2), state


TASK = Task(init, loss, DATA)


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit], ids=["bare", "filter_jit"])
def test_only_arrays_of_floats_train_and_nothing_is_pointed_out(wrap):
    plan, initial = plan_for(dataclasses.replace(TASK, loss=wrap(loss)))
    layers = ("hidden/layer", "norm")
    assert plan.model.trained == tuple(f"0/{m}/{n}" for m in layers for n in ("bias", "weight"))
    state = {"1/0/0", "1/0/1", "1/1", "1/2/0", "1/2/1"}
    assert plan.model.trace.result.changed.keys() == state
    assert initial.leaves.keys() == {*plan.model.trained, *state, "0/order"}
    assert lint.find_warnings(plan, initial.leaves, has_values=False) == []


def test_stock_attention_needs_no_key():
    def attend(model, x):
        return model(x, x, x).mean()

    plan, _ = plan_for(Task(lambda rng: eqx.nn.MultiheadAttention(1, 3, key=rng), attend, DATA))
    assert len(plan.model.trained) == 4


def test_a_python_float_outside_a_module_still_trains():
    layout = ModelLayout({"net": eqx.nn.Dropout(0.1), "w": 0.0})
    assert layout.parameters == ["w"]


def test_the_model_of_evaluation_is_in_inference_mode_and_leaves_it_to_train_again():
    def flags(pair):
        return [layer.inference for layer in (pair[0].hidden, pair[0].norm, pair[0].dropout)]

    plan, initial = plan_for(TASK)
    model, state = plan.model.layout.assemble(initial.leaves, KEY, train=False)
    assert flags((model, state)) == [True] * 3

    for given, expected in [
        (model, [False] * 3),
        (eqx.nn.inference_mode(init(KEY)[0]), [False] * 3),
        (eqx.tree_at(lambda m: m.norm.inference, init(KEY)[0], True), [False, True, False]),
    ]:
        again, _ = plan_for(dataclasses.replace(TASK, init=lambda _, m=given: (m, state)))
        assert flags(again.model.layout.assemble(initial.leaves, KEY, train=True)) == expected


def test_a_users_optimizer_sees_the_filtered_model():
    seen = []
    spy = optax.GradientTransformation(lambda p: seen.append(p) or (p, ()), None)
    plan, initial = plan_for(dataclasses.replace(TASK, optimizer=spy))
    params = plan.model.params(initial.leaves)
    stored = plan.update_rule.optimizer(params, 1.0).init(params)
    own = eqx.filter(init(KEY)[0], eqx.is_inexact_array)
    assert jax.tree.structure(seen[0]) == jax.tree.structure(own)
    assert named_leaves(stored, "").keys() == {f"0/{name}" for name in plan.model.trained}


def test_two_states_of_one_class_are_told_apart_by_their_places():
    def twins(rng):
        return {"student": init(rng), "teacher": init(rng)}

    def placed(both, x, y, rng):
        (value, state), (target, _) = (loss(both[name], x, y, rng) for name in both)
        return value * target, {}, {"student": (None, state)}

    plan, _ = plan_for(Task(twins, placed, DATA), freeze=["teacher/0"])
    assert {name.split("/")[0] for name in plan.model.trace.result.changed} == {"student"}
    assert "teacher/1/2/0" in plan.model.frozen
    assert "student/1/2/0" not in plan.model.frozen
    with pytest.raises(TaskError, match="State that fits 2 of the model's"):
        plan_for(Task(twins, lambda both, x, y, rng: loss(both["student"], x, y, rng), DATA))


@pytest.mark.slow
def test_state_carries_on_from_checkpoints_under_every_strategy(tmp_path):
    layouts = [{"strategy": s} for s in ("shard_map", "pmap", "fsdp")] + [{"tensor": 2}]
    history = []
    for step, parallelism in enumerate(layouts, start=1):
        keys = {"parallelism": parallelism, "microbatch_size": 4, "diagnostics_every": 0}
        result = train(TASK, devices=2, steps=step, checkpoints=tmp_path, **keys)
        history.append(result.history[-1])

    model, start = init(KEY)
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def own_loss(params, state, batch, key):
        # Microbatches' states are averaged, which has made a float of the flag.
        state = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), state, start)
        return loss((eqx.combine(params, rest), state), batch["x"], batch["y"], key)

    batch_at = shuffled_batches(DATA, 8)
    expected = train_with_state(params, start, own_loss, batch_at, 4, microbatches=2)
    totals = [{name: line[name] for name in ("loss", "grad_norm")} for line in expected.history]
    assert_history_matches(history, totals)
    assert_params_match(eqx.filter(result.model, eqx.is_array), expected.params)
    assert_params_match(load_params(result.checkpoint), expected.params)
    assert result.model[0].temperatures == (2.0, 0.5)


@pytest.mark.slow
def test_the_trainer_never_imports_equinox():
    program = (
        "import sys; from quadriga.train.models.layout import ModelLayout; "
        "ModelLayout({'w': 0.0}); sys.exit('equinox' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
