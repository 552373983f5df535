"""The kinds of model and loss that people bring, each beside a plain loop on one device."""

import collections
import dataclasses
import functools
import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from quadriga.train import Max, Mean, Sum, Task, TaskError, fit, load_params
from quadriga.train.checkpoints.loading import find_checkpoint
from tests.support.training import reference
from tests.support.training.reference import (
    assert_history_matches,
    assert_matches,
    assert_params_match,
    leaves_by_name,
    shuffled_batches,
)
from tests.support.training.stateful_reference import train_nnx, train_with_state

STEPS, BATCH = 4, 16
KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


DATA = {"x": normal(40, 3, seed=1), "y": normal(40, 2, seed=2)}
HELD_OUT = {"x": normal(22, 3, seed=3), "y": normal(22, 2, seed=4)}


def run(task, devices=4, **keys):
    defaults = {"steps": STEPS, "batch_size": BATCH, "resources": {"devices": devices}}
    if task.optimizer is None:
        defaults["optimizer"] = {"name": "sgd", "learning_rate": 0.1}
    return fit(task, quiet=True, **defaults | keys)


def plain_loop(params, loss, data=DATA, **options):
    return reference.train(params, loss, shuffled_batches(data, BATCH), STEPS, **options)


def mse(predicted, y):
    return jnp.mean((predicted - y) ** 2)


def linear(_=None, seed=0):
    return {"w": normal(3, 2, seed=seed), "b": normal(2, seed=seed)}


def predict(params, x):
    return x @ params["w"] + params["b"]


def linear_loss(params, batch):
    return mse(predict(params, batch["x"]), batch["y"])


def called_loss(model, batch):
    return mse(model(batch["x"]), batch["y"])


# Recurrent models

SEQUENCES = {"x": normal(40, 5, 3), "y": DATA["y"]}


class Recurrent(nnx.Module):
    def __init__(self, rng):
        rngs = nnx.Rngs(rng)
        self.rnn = nnx.RNN(nnx.LSTMCell(3, 2, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.rnn(x)[:, -1]


@functools.cache
def lstm_reference():
    cell = Recurrent(KEY).rnn.cell
    graph, params, rest = nnx.split(cell, nnx.Param, ...)

    def unrolled(params, batch):
        cell, carry = nnx.merge(graph, params, rest), (jnp.zeros((BATCH, 2)),) * 2
        for x in batch["x"].swapaxes(0, 1):
            carry, output = cell(carry, x)
        return mse(output, batch["y"])

    return plain_loop(params, unrolled, SEQUENCES)


def test_an_lstm_trains_inside_nnx_rnn():
    result = run(Task(Recurrent, called_loss, SEQUENCES), microbatch_size=2)
    expected = lstm_reference()
    totals = [{name: line[name] for name in ("loss", "grad_norm")} for line in expected.history]
    assert_history_matches(result.history, totals)
    assert_params_match(result.model.rnn.cell, expected.params)


def test_an_lstm_trains_inside_the_users_own_scan():
    def loss(cell, batch):
        zeros = jnp.zeros((len(batch["x"]), 2))
        _, outputs = jax.lax.scan(lambda *a: cell(*a), (zeros, zeros), batch["x"].swapaxes(0, 1))
        return mse(outputs[-1], batch["y"])

    task = Task(lambda rng: Recurrent(rng).rnn.cell, loss, SEQUENCES)
    assert_matches(run(task, parallelism={"strategy": "pmap"}), lstm_reference())


# A loss over the global batch


def contrastive_loss(params, x, y):
    keys = jax.lax.all_gather(predict(params["key"], x**2) + y, "data", tiled=True)
    own = jax.lax.axis_index("data") * len(x) + jnp.arange(len(x))
    logits = predict(params["query"], x) @ keys.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, own).mean()


def whole_contrastive_loss(params, batch):
    keys = predict(params["key"], batch["x"] ** 2) + batch["y"]
    return -jnp.diag(jax.nn.log_softmax(predict(params["query"], batch["x"]) @ keys.T)).mean()


def two_towers(_=None):
    return {"query": linear(), "key": linear(seed=1)}


CONTRASTIVE = Task(two_towers, contrastive_loss, DATA, HELD_OUT, axis_name="data")


@pytest.mark.parametrize(("devices", "strategy"), [(1, "shard_map"), (2, "pmap"), (4, "shard_map")])
def test_a_contrastive_loss_sees_the_global_batch(devices, strategy):
    result = run(CONTRASTIVE, devices, parallelism={"strategy": strategy})

    expected = plain_loop(two_towers(), whole_contrastive_loss)
    assert_matches(result, expected)
    assert "grad_noise_scale" not in result.metrics
    full, rest = (
        whole_contrastive_loss(expected.params, {name: x[rows] for name, x in HELD_OUT.items()})
        for rows in (slice(16), slice(16, 22))
    )
    np.testing.assert_allclose(result.metrics["eval/loss"], (16 * full + 6 * rest) / 22, rtol=1e-5)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"microbatch_size": 2}, "Remove microbatch_size"),
        ({"deterministic": True}, "Remove deterministic"),
        ({"resources": {"min_devices": 1, "max_devices": 4}}, "resources.devices to one number"),
    ],
)
def test_a_contrastive_loss_refuses_what_would_cut_its_batch(keys, advice):
    with pytest.raises(TaskError, match=rf"test_task_kinds.py:\d+: .*collective.*{advice}"):
        run(CONTRASTIVE, **keys)


def test_a_collective_over_another_axis_than_the_tasks_is_refused():
    with pytest.raises(TaskError, match=r"over 'data', but the task's axis_name is 'batch'"):
        run(dataclasses.replace(CONTRASTIVE, axis_name="batch"))


# Teachers, averages and targets


class Pair(nnx.Module):
    def __init__(self, rng):
        rngs = nnx.Rngs(rng)
        self.student, self.teacher = nnx.Linear(3, 2, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)


@pytest.mark.parametrize("how", ["stop_gradient", "freeze"])
def test_a_teacher_gets_no_update_decay_or_optimizer_state(how, tmp_path):
    def loss(model, x):
        target = model.teacher(x)
        return mse(model.student(x), target if how == "freeze" else jax.lax.stop_gradient(target))

    result = run(
        Task(Pair, loss, DATA),
        optimizer={"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.5},
        freeze=["teacher/*"] if how == "freeze" else [],
        checkpoints=tmp_path,
    )

    start = Pair(KEY)
    expected = plain_loop(
        nnx.Dict(student=start.student),
        lambda model, batch: mse(model.student(batch["x"]), start.teacher(batch["x"])),
        optimizer=optax.adamw(
            0.1, weight_decay=0.5, mask=lambda tree: jax.tree.map(lambda p: p.ndim == 2, tree)
        ),
    )
    assert_matches(result, expected)
    assert_params_match(result.model.teacher, start.teacher, tolerance=0)
    moments = " ".join(find_checkpoint(tmp_path)[1].tilings["optimizer"])
    assert "student" in moments
    assert "teacher" not in moments


def test_averaged_weights_serve_evaluation_and_can_be_loaded(tmp_path):
    result = run(Task(linear, linear_loss, DATA, HELD_OUT), ema=0.75, checkpoints=tmp_path)

    expected = plain_loop(linear(), linear_loss)
    average = jax.tree.map(
        lambda *steps: np.average(steps, 0, 0.75 ** -np.arange(len(steps))),
        *expected.trajectory[1:],
    )
    assert_matches(result, expected)
    np.testing.assert_allclose(
        result.metrics["eval/loss"], linear_loss(average, HELD_OUT), rtol=1e-5
    )
    assert_params_match(load_params(result.checkpoint, ema=True), average)
    assert_params_match(load_params(result.checkpoint), expected.params)


def bootstrapped(online, target, batch):
    return mse(online(batch["x"]), batch["y"] + 0.9 * jax.lax.stop_gradient(target(-batch["x"])))


def test_a_plain_target_network_is_copied_every_other_step():
    def loss(model, batch):
        online, target = (functools.partial(predict, model[name]) for name in ("online", "target"))
        return bootstrapped(online, target, batch)

    def copy_to_target(model, step):
        return model | {"target": optax.periodic_update(model["online"], model["target"], step, 2)}

    model = {"online": linear(), "target": linear(seed=1)}
    result = run(Task(lambda _: model, loss, DATA, after_update=copy_to_target), steps=5)

    expected, gradient = dict(model), jax.jit(jax.grad(loss))
    for step in range(1, 6):
        grads = gradient(expected, shuffled_batches(DATA, BATCH)(step))
        expected = jax.tree.map(lambda p, g: p - 0.1 * g, expected, grads)
        if step in (2, 4):
            expected["target"] = expected["online"]
    assert_params_match(result.model, expected)


def test_an_nnx_target_network_follows_by_mutation():
    def loss(model, batch):
        return bootstrapped(model.student, model.teacher, batch)

    def follow(model, step):
        new, old = nnx.state(model.student), nnx.state(model.teacher)
        nnx.update(model.teacher, optax.incremental_update(new, old, 0.25))
        return model

    result = run(Task(Pair, loss, DATA, after_update=follow), freeze=["teacher"])

    expected, gradient = Pair(KEY), jax.jit(jax.grad(loss))
    for step in range(1, STEPS + 1):
        grads = gradient(expected, shuffled_batches(DATA, BATCH)(step))
        expected = follow(jax.tree.map(lambda p, g: p - 0.1 * g, expected, grads), step)
    assert_params_match(result.model, expected)


# BatchNorm and dropout


class NnxNet(nnx.Module):
    def __init__(self, rng):
        rngs = nnx.Rngs(rng)
        self.hidden = nnx.Linear(3, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.out = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(self.norm(self.hidden(x))))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(8, use_bias=False)(x))
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=not train)(x))


def linen_init(rng):
    return LinenNet().init(rng, DATA["x"], train=False)


def linen_loss(variables, x, y, rng, train):
    predicted, new_state = LinenNet().apply(
        variables, x, train, rngs={"dropout": rng}, mutable=["batch_stats"]
    )
    return mse(predicted, y), {}, new_state


STATEFUL = {
    "nnx": Task(NnxNet, called_loss, DATA, HELD_OUT),
    "linen": Task(linen_init, linen_loss, DATA, HELD_OUT),
}


@functools.cache
def stateful_reference(library):
    """Parameters and running statistics, and the evaluation that they give without dropout."""
    batch_at = shuffled_batches(DATA, BATCH)
    if library == "nnx":
        trained = train_nnx(NnxNet(KEY), called_loss, batch_at, STEPS, microbatches=4)
        leaves = nnx.state(trained.params, (nnx.Param, nnx.BatchStat))
        return trained._replace(params=leaves), called_loss(trained.params, HELD_OUT)

    def loss(params, state, batch, key):
        return linen_loss({"params": params} | state, **batch, rng=key, train=True)[::2]

    state = linen_init(KEY)
    trained = train_with_state(state.pop("params"), state, loss, batch_at, STEPS, microbatches=4)
    variables = {"params": trained.params[0]} | trained.params[1]
    held_out = mse(LinenNet().apply(variables, HELD_OUT["x"], train=False), HELD_OUT["y"])
    return trained._replace(params=variables), held_out


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.parametrize("library", STATEFUL)
def test_batch_norm_and_dropout_carry_on_from_checkpoints_on_one_to_four_devices(library, tmp_path):
    history = []
    for step, devices in enumerate([2, 1, 4, 3], start=1):
        task = STATEFUL[library]
        task = task if step == STEPS else dataclasses.replace(task, eval_data=None)
        result = run(task, devices, steps=step, microbatch_size=4, checkpoints=tmp_path)
        history.append(result.history[-1])

    expected, held_out_loss = stateful_reference(library)
    assert_history_matches(history, expected.history)
    assert_params_match(result.model, expected.params)
    assert_params_match(load_params(result.checkpoint), expected.params)
    np.testing.assert_allclose(result.metrics["eval/loss"], held_out_loss, rtol=1e-5)


# Integers and random keys


class Counting(nnx.Module):
    def __init__(self, rng):
        self.linear = nnx.Linear(3, 2, rngs=nnx.Rngs(rng))
        self.calls = nnx.Variable(jnp.int32(0))
        self.order = nnx.Variable(jnp.array([2, 0, 1]))
        self.key = nnx.Variable(rng)

    def __call__(self, x):
        self.calls[...] += 1
        self.key[...], noise = jax.random.split(self.key[...])
        return self.linear(x[:, self.order[...]]) + jax.random.normal(noise, (2,))


def test_integers_and_keys_in_a_module_advance_once_a_step_across_a_checkpoint(tmp_path):
    task = Task(Counting, called_loss, DATA, HELD_OUT)
    run(task, 3, steps=2, microbatch_size=2, checkpoints=tmp_path)
    result = run(task, 4, microbatch_size=2, checkpoints=tmp_path)

    expected, gradient = Counting(KEY), nnx.jit(nnx.grad(called_loss))
    for step in range(1, STEPS + 1):
        grads = gradient(expected, shuffled_batches(DATA, BATCH)(step))
        params = nnx.state(expected, nnx.Param)
        nnx.update(expected, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
    assert_params_match(result.model, expected)
    assert result.model.calls[...] == STEPS
    assert result.model.key[...] == expected.key[...]


def test_a_plain_tree_changes_its_integers_and_keys_through_the_new_state():
    def loss(model, batch):
        key, noise = jax.random.split(model["key"])
        new_state = {"key": key, "countdown": model["countdown"] - 1}
        return linear_loss(model, batch), {"noise": jax.random.normal(noise)}, new_state

    result = run(Task(lambda rng: linear() | {"key": rng, "countdown": np.int32(0)}, loss, DATA))

    assert_matches(result, plain_loop(linear(), linear_loss))
    assert result.model["countdown"] == -STEPS
    key = KEY
    for line in result.history:
        key, noise = jax.random.split(key)
        np.testing.assert_allclose(line["noise"], jax.random.normal(noise), rtol=1e-5)


# The task's own optimizer


class NnxMlp(nnx.Module):
    def __init__(self, rng):
        rngs = nnx.Rngs(rng)
        self.layers = nnx.List([nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)])

    def __call__(self, x):
        return self.layers[1](jnp.tanh(self.layers[0](x)))


LINEN_MLP = nn.Sequential([nn.Dense(4), jnp.tanh, nn.Dense(2)])


@dataclasses.dataclass
class Library:
    """How the users of one library write a task, and the tree that they hand to Optax."""

    init: object
    loss: object
    params_of: object
    model_of: object
    first_layer: str


LIBRARIES = {
    "nnx": Library(
        NnxMlp,
        called_loss,
        lambda model: nnx.state(model, nnx.Param),
        lambda params: nnx.merge(nnx.graphdef(nnx.eval_shape(lambda: NnxMlp(KEY))), params),
        "layers/0",
    ),
    "linen": Library(
        lambda rng: LINEN_MLP.init(rng, DATA["x"]),
        lambda variables, batch: mse(LINEN_MLP.apply(variables, batch["x"]), batch["y"]),
        lambda variables: variables["params"],
        lambda params: {"params": params},
        "layers_0",
    ),
    "plain": Library(
        lambda _: [(normal(3, 4), normal(4)), (normal(4, 2), normal(2))],
        lambda p, batch: mse(
            jnp.tanh(batch["x"] @ p[0][0] + p[0][1]) @ p[1][0] + p[1][1], batch["y"]
        ),
        lambda params: params,
        lambda params: params,
        "0",
    ),
}


def two_rates(labels):
    decaying = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9))
    return optax.multi_transform({"matrix": decaying, "bias": optax.sgd(0.01)}, labels)


def labels_of(params):
    return jax.tree.map(lambda leaf: "matrix" if leaf.ndim == 2 else "bias", params)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize("frozen", [False, True], ids=["all", "first-layer-frozen"])
def test_labels_written_for_the_users_own_tree_choose_the_optimizer(library, frozen):
    params = library.params_of(library.init(KEY))
    optimizer = two_rates(labels_of(params))
    task = Task(library.init, library.loss, DATA, optimizer=optimizer)
    result = run(task, freeze=[library.first_layer] if frozen else [])

    is_frozen = [frozen and name.startswith(library.first_layer) for name in leaves_by_name(params)]
    expected = plain_loop(
        params,
        lambda params, batch: library.loss(library.model_of(params), batch),
        optimizer=optax.chain(
            optimizer, optax.freeze(jax.tree.structure(params).unflatten(is_frozen))
        ),
    )
    assert_params_match(library.params_of(result.model), expected.params)


def test_a_mask_computed_from_nnx_paths_survives_a_checkpoint(tmp_path):
    def kernels(params):
        return nnx.map_state(lambda path, _: path[-1] == "kernel", params)

    optimizer = optax.adamw(0.1, weight_decay=0.5, mask=kernels)
    task = Task(NnxMlp, called_loss, DATA, optimizer=optimizer)
    run(task, steps=2, checkpoints=tmp_path)
    result = run(task, checkpoints=tmp_path)

    graph, params = nnx.split(NnxMlp(KEY))
    expected = plain_loop(
        nnx.to_pure_dict(params),
        lambda params, batch: called_loss(nnx.merge(graph, params), batch),
        optimizer=optax.adamw(
            0.1, weight_decay=0.5, mask=lambda tree: jax.tree.map(lambda p: p.ndim == 2, tree)
        ),
    )
    assert_params_match(result.model, expected.params)


def test_an_optimizer_that_watches_the_loss_is_given_it():
    optimizer = optax.polyak_sgd(max_learning_rate=10.0)
    result = run(Task(linear, linear_loss, DATA, optimizer=optimizer))

    params, gradient = linear(), jax.jit(jax.value_and_grad(linear_loss))
    state = optimizer.init(params)
    for step in range(1, STEPS + 1):
        value, grads = gradient(params, shuffled_batches(DATA, BATCH)(step))
        updates, state = optimizer.update(grads, state, params, value=value)
        params = optax.apply_updates(params, updates)
    assert_params_match(result.model, params)


# Wrapped losses


def test_a_jitted_loss_is_bound_by_its_own_names():
    @functools.partial(jax.jit, static_argnames="train")
    def loss(x, train, params, batch):
        return Mean((predict(params, x) - batch["y"]) ** 2 * (1 if train else 100))

    assert_matches(run(Task(linear, loss, DATA)), plain_loop(linear(), linear_loss))


def test_a_loss_under_nnx_jit_still_changes_its_module():
    result = run(Task(NnxNet, nnx.jit(called_loss), DATA), microbatch_size=4)
    assert_matches(result, stateful_reference("nnx")[0])


def test_a_partial_loss_keeps_the_values_that_it_was_given():
    def loss(apply, params, scale, x, y):
        return scale * mse(apply(params, x), y)

    with_a_namesake = DATA | {"scale": np.zeros(40)}
    result = run(Task(linear, functools.partial(loss, predict, scale=0.5), with_a_namesake))

    assert_matches(result, plain_loop(linear(), lambda *both: 0.5 * linear_loss(*both)))


# Data functions


def test_a_data_function_gets_the_step_and_the_positions_of_its_examples():
    def rows(step, indices):
        return {name: column[indices % 40] / step for name, column in DATA.items()}

    result = run(Task(linear, linear_loss, rows), devices=3, microbatch_size=4)

    def batch_at(step):
        return rows(step, np.arange((step - 1) * BATCH, step * BATCH))

    assert_matches(result, reference.train(linear(), linear_loss, batch_at, STEPS))


def test_a_data_functions_keys_never_repeat_and_do_not_depend_on_the_devices():
    def keys_on(devices):
        seen = {}

        def rows(rng, indices):
            seen[int(indices[0])] = tuple(jax.random.key_data(rng).tolist())
            return {name: column[:4] for name, column in DATA.items()}

        run(Task(linear, linear_loss, rows), devices, microbatch_size=4)
        return seen

    keys = keys_on(1)
    assert len(set(keys.values())) == STEPS * 4
    assert keys_on(3) == keys


def test_a_data_function_gets_the_model_that_the_last_step_left():
    seen = {}

    def rows(model, step, indices):
        seen[step] = model
        return {name: column[indices % BATCH] for name, column in DATA.items()}

    run(Task(linear, linear_loss, rows))

    batch = {name: column[:BATCH] for name, column in DATA.items()}
    expected = reference.train(linear(), linear_loss, lambda _: batch, STEPS)
    for step in range(1, STEPS + 1):
        assert_params_match(seen[step], expected.trajectory[step - 1])


def numbered(indices):
    return {"number": indices.astype(np.float32)}


def numbered_loss(weight, number):
    return jnp.mean(weight * number), {"sum": Sum(number), "last": Max(number)}


@pytest.mark.parametrize("eval_data", [numbered, numbered(np.arange(50))], ids=["function", "dict"])
def test_eval_size_bounds_the_evaluation(eval_data):
    task = Task(lambda _: 1.0, numbered_loss, numbered, eval_data, eval_size=23)
    metrics = run(task, steps=1).metrics
    assert (metrics["eval/sum"], metrics["eval/last"]) == (sum(range(23)), 22)


def test_an_evaluation_function_without_eval_size_is_refused():
    with pytest.raises(TaskError, match=r"test_task_kinds.py:\d+: .*Add eval_size=N"):
        run(Task(lambda _: 1.0, numbered_loss, numbered, numbered))


# Notebooks

CELLS = [
    """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from quadriga.train import Task, TaskError, fit, load_params
x = np.linspace(-1, 1, 32)
data = {"x": x, "y": 3 * x}
task = Task(lambda rng: {"w": 0.0}, lambda p, x, y: jnp.mean((p["w"] * x - y) ** 2), data)
job = dict(batch_size=8, optimizer={"name": "sgd", "learning_rate": 0.5}, checkpoints="saved")
first = fit(task, steps=5, **job)
""",
    """
second = fit(task, steps=60, **job)
print([second.history[-1]["step"], round(float(load_params(second.checkpoint)["w"]), 3)])
""",
    """
def loss(p, x):
    return p["w"] * x.mean() if p["w"] > 0 else 0.0
try:
    fit(Task(task.init, loss, data), steps=1, batch_size=8)
except TaskError as error:
    print(error)
""",
]


@pytest.mark.slow
def test_fit_trains_resumes_and_explains_in_a_notebook_kernel(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    from nbformat.v4 import new_code_cell, new_notebook

    kernel = tmp_path / "kernels" / "this-python"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = new_notebook(cells=[new_code_cell(cell) for cell in CELLS])

    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="this-python")

    trained, resumed, explained = ("".join(o.text for o in c.outputs) for c in notebook.cells)
    assert "step 5/5  loss" in trained
    assert "[60, 3.0]" in resumed
    assert "Use jnp.where" in explained
    assert 'if p["w"] > 0' in explained


def test_a_field_called_value_keeps_its_name_unlike_the_inside_of_a_flax_box(tmp_path):
    Heads = collections.namedtuple("Heads", "policy value")

    def init(rng):
        boxed = nn.Partitioned(normal(2), (None,))
        return {"heads": Heads(normal(3, 2), normal(3, 2, seed=1)), "bias": boxed}

    def loss(params, x, y):
        errors = Heads(*(mse(x @ head + params["bias"].value, y) for head in params["heads"]))
        return sum(errors), {"errors": errors}

    result = run(Task(init, loss, DATA), checkpoints=tmp_path)
    assert {"errors/policy", "errors/value"} < result.metrics.keys()
    saved = load_params(result.checkpoint)
    np.testing.assert_array_equal(saved["heads"]["value"], result.model["heads"].value)
    np.testing.assert_array_equal(saved["bias"], result.model["bias"].value)
