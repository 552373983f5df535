"""Training and evaluation modes, and frozen statistics, in NNX, Linen and Equinox."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from quadriga.train import Task, TaskError
from quadriga.train.run import lint
from tests.support.training.small_tasks import StatefulNet, plan_for, stateful_task, train

KEY = jax.random.key(0)
X = (5 + 3 * np.random.default_rng(0).normal(size=(8, 3))).astype(np.float32)
BY_BATCH = np.mean(((X - X.mean(0)) / X.std(0)) ** 2)
BY_RUNNING_STATISTICS = np.mean(X**2)


def outcome(task, train=True, **keys):
    """The loss of one call on X, as a step would make it, and the state that it changes."""
    plan, initial = plan_for(task, **keys)
    lint.find_warnings(plan, initial.leaves, has_values=False)
    result = jax.jit(lambda x: plan.model.objective(x, {"x": X}, KEY, 1, train=train))(
        initial.leaves
    )
    moved = {
        n for n, x in result.changed.items() if np.any(x != initial.leaves[n])
    } - plan.model.frozen
    return float(result.loss.compute()), moved


# Frozen statistics. Each model passes the mode with the call, which overrides the layer's own.


class OwnNorm(nnx.BatchNorm):
    def __call__(self, x, train):
        return super().__call__(x, not train)


def nnx_task():
    def init(rng):
        return nnx.Dict(norm=OwnNorm(3, rngs=nnx.Rngs(rng)), gain=nnx.Param(jnp.ones(())))

    return Task(init, lambda m, x, train: jnp.mean(m.gain * m.norm(x, train) ** 2), {"x": X})


class LinenNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.remat(nn.BatchNorm)(use_running_average=not train, name="norm")(x)
        return jnp.mean(self.param("gain", nn.initializers.ones, ()) * x**2)


@functools.partial(jax.jit, static_argnames="train")  # Its trace must not outlive a job's freeze.
def linen_loss(variables, x, train):
    loss, state = LinenNorm().apply(variables, x, train, mutable=["batch_stats"])
    return loss, {}, state


def linen_task(loss=linen_loss):
    return Task(lambda rng: LinenNorm().init(rng, X, False), loss, {"x": X})


class EquinoxNorm(eqx.Module):
    norm: eqx.nn.BatchNorm
    gain: jax.Array


def equinox_loss(pair, x, train):
    model, state = pair
    norm = functools.partial(model.norm, inference=not train)
    x, state = jax.vmap(norm, (0, None), (0, None), "batch")(x, state)
    return jnp.mean(model.gain * x**2), state


def equinox_task(loss=equinox_loss):
    def init(_):
        norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
        return eqx.nn.make_with_state(EquinoxNorm)(norm, jnp.ones(()))

    return Task(init, loss, {"x": X})


@pytest.mark.parametrize(
    ("task", "freeze", "holds"),
    [
        (nnx_task, ["norm"], True),
        (nnx_task, ["*/mean", "*/var"], True),
        (nnx_task, ["norm/scale", "norm/bias"], False),
        (linen_task, ["norm"], True),
        (linen_task, ["batch_stats"], True),
        (linen_task, ["params/norm"], False),
        (equinox_task, ["norm"], True),
        (equinox_task, ["0/norm/batch_state_index"], True),
        (equinox_task, ["norm/weight", "norm/bias"], False),
    ],
)
def test_training_normalizes_by_frozen_statistics_and_updates_any_others(task, freeze, holds):
    loss, moved = outcome(task(), freeze=freeze)
    assert loss == pytest.approx(BY_RUNNING_STATISTICS if holds else BY_BATCH, rel=1e-4)
    assert bool(moved) != holds


def test_a_frozen_batch_norm_gives_one_loss_in_training_and_evaluation():
    rows = {"x": X}
    task = Task(nnx_task().init, nnx_task().loss, rows, eval_data=rows)
    keys = {"optimizer": {"name": "sgd", "learning_rate": 0.01}, "steps": 2, "eval_every": 1}
    result = train(task, devices=2, freeze=["norm"], **keys)
    first, second = result.history
    assert second["loss"] == pytest.approx(first["eval/loss"], rel=1e-5)
    assert type(result.model.norm) is OwnNorm


def test_of_two_linen_models_only_the_frozen_one_holds_its_statistics():
    def loss(both, x, train):
        student, _, state = linen_loss.__wrapped__(both["student"], x, train)
        teacher, _ = nn.BatchNorm(not train).apply(both["teacher"], x, mutable=["batch_stats"])
        return student + jnp.mean(teacher**2), {}, {"student": state}

    def init(rng):
        return {"student": linen_task().init(rng), "teacher": nn.BatchNorm(True).init(rng, X)}

    loss, moved = outcome(Task(init, loss, {"x": X}), freeze=["teacher"])
    assert loss == pytest.approx(BY_BATCH + BY_RUNNING_STATISTICS, rel=1e-4)
    assert moved == {"student/batch_stats/norm/mean", "student/batch_stats/norm/var"}


def test_frozen_statistics_that_a_layer_of_the_users_own_ignores_are_refused():
    def loss(model, x, train):
        centre = x.mean() if train else model["centre"]
        return jnp.mean(model["w"] * (x - centre) ** 2), {}, {"centre": x.mean()}

    task = Task(lambda _: {"w": 1.0, "centre": 0.0}, loss, {"x": X})
    with pytest.raises(TaskError, match="freeze holds centre, which evaluation uses"):
        outcome(task, freeze=["centre"])


def test_linens_collections_are_updated_from_aux_too():
    def loss(variables, x, train):
        return linen_loss(variables, x, train)[::2]

    assert outcome(linen_task(loss))[1] == {"batch_stats/norm/mean", "batch_stats/norm/var"}
    assert plan_for(linen_task(loss))[0].model.trace.result.aux == {}


@pytest.mark.parametrize(("task", "loss"), [(linen_task, linen_loss), (equinox_task, equinox_loss)])
def test_a_loss_that_drops_the_new_statistics_is_refused(task, loss):
    with pytest.raises(TaskError, match=r"never updated\. Return the new state third"):
        outcome(task(lambda model, x, train: loss(model, x, train)[0]))


def test_an_after_update_that_returns_only_linens_parameters_is_refused():
    task = Task(linen_task().init, linen_loss, {"x": X}, after_update=lambda v, step: v["params"])
    with pytest.raises(TaskError, match="after_update returns matches no part of the model"):
        outcome(task)


# Modes


def modes_in_training(init, loss=lambda model, x: sum(m(x).mean() for m in model.values()), **keys):
    """The paths of the flags that are still in evaluation mode in the loss."""
    seen = []

    def watched(model, x):
        layers = nnx.iter_modules(model)
        flags = [
            (p, vars(m).get("deterministic", vars(m).get("use_running_average"))) for p, m in layers
        ]
        seen.append({"/".join(path) for path, flag in flags if flag})
        return loss(model, x)

    plan, initial = plan_for(Task(init, watched, {"x": X}), **keys)
    jax.eval_shape(lambda x: plan.model.objective(x, {"x": X}, KEY, 1, train=True), initial.leaves)
    return seen[-1]


def evaluating(model):
    model.eval()
    return model


@functools.cache
def fitted():
    return train(stateful_task(eval_data=None), steps=1).model


def test_the_model_that_fit_returned_trains_like_one_in_training_mode():
    by_hand = nnx.clone(fitted())
    by_hand.train()
    found, expected = (
        outcome(Task(lambda _, m=m: m, lambda model, x: model(x).mean(), {"x": X}))
        for m in (fitted(), by_hand)
    )
    assert found == expected
    assert found[1] == {"norm/mean", "norm/var"}
    assert fitted().dropout.deterministic is True


def test_a_fitted_model_inside_a_new_one_trains_in_training_mode():
    assert modes_in_training(lambda rng: nnx.Dict(body=fitted(), new=StatefulNet(rng))) == set()


def test_a_model_that_is_wholly_in_evaluation_mode_trains_in_training_mode():
    assert modes_in_training(lambda rng: evaluating(nnx.Dict(net=StatefulNet(rng)))) == set()


def test_a_layer_that_was_set_by_itself_keeps_its_mode():
    def init(rng):
        net = StatefulNet(rng)
        net.norm.use_running_average = True
        return nnx.Dict(net=net)

    assert modes_in_training(init) == {"net/norm"}


@pytest.mark.parametrize("freeze", [["teacher"], []], ids=["frozen", "stop_gradient"])
def test_a_teacher_stays_in_evaluation_mode_while_its_copy_trains(freeze):
    def loss(model, x):
        target = model.teacher(x) if freeze else jax.lax.stop_gradient(model.teacher(x))
        return jnp.mean((model.student(x) - target) ** 2)

    def init(_):
        return nnx.Dict(student=nnx.clone(fitted()), teacher=fitted())

    assert modes_in_training(init, loss, freeze=freeze) == {"teacher/norm", "teacher/dropout"}


def test_dropout_that_has_no_source_of_keys_stays_off():
    def init(rng):
        off = nnx.Dropout(0.5, deterministic=True)
        return nnx.Dict(off=off, linear=nnx.Linear(3, 3, rngs=nnx.Rngs(rng)))

    assert modes_in_training(init) == {"off"}


# Writes to parameters


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit, nnx.remat], ids=["bare", "jit", "remat"])
def test_a_write_to_an_nnx_param_is_kept_and_a_transform_alone_is_no_write(wrap):
    def loss(model, x):
        model.clipped.set_value(jnp.clip(model.clipped[...], -1, 1))
        scale = nnx.scan(lambda x, w: x * w[...], out_axes=nnx.Carry)(x, model.stack)
        return wrap(lambda model: jnp.mean(model.clipped * scale))(model)

    def init(_):
        return nnx.Dict(clipped=nnx.Param(3.0), stack=nnx.Param(np.ones((2, 3), np.float32)))

    plan, _ = plan_for(Task(init, loss, {"x": X}))
    assert set(plan.model.trace.result.changed) == {"clipped"}
    assert plan.model.trained == ("clipped", "stack")


# Python numbers as state


def test_an_nnx_variable_that_starts_as_a_python_integer_counts():
    def loss(model, x):
        model.calls.set_value(model.calls.get_value() + 1)
        return jnp.mean(model.w * x)

    task = Task(lambda _: nnx.Dict(w=nnx.Param(1.0), calls=nnx.Variable(0)), loss, {"x": X})
    assert outcome(task)[1] == {"calls"}


def test_a_change_to_a_python_integer_in_a_plain_tree_is_refused():
    def loss(model, x):
        return jnp.mean(model["w"] * x), {}, {"calls": model["calls"] + 1, "last": x.mean()}

    with pytest.raises(TaskError, match=r"new value for calls.*jnp.int32\(0\)"):
        outcome(Task(lambda _: {"w": 1.0, "calls": 0, "last": 0.0}, loss, {"x": X}))
