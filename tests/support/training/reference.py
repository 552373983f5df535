"""The plain single-device loop that the trainer must match. It shares no step code with it."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from quadriga.train.data.shuffle import shuffled_indices

TOLERANCE = 1e-5


class Reference(NamedTuple):
    params: Any
    history: list[dict[str, float]]
    """Per step: loss, grad_norm, grad_norm/<layer> and each aux value."""
    trajectory: list[Any]
    """The parameters after each step, from step 0."""


def shuffled_batches(arrays, batch_size, seed=0):
    """Maps a step, from 1, to its examples out of a dict of arrays."""
    size = len(next(iter(arrays.values())))

    def batch_at(step):
        indices = shuffled_indices(size, seed, (step - 1) * batch_size, batch_size)
        return {name: np.asarray(column)[indices] for name, column in arrays.items()}

    return batch_at


def train(params, loss, batch_at, steps, *, learning_rate=0.1, optimizer=None):
    """SGD, or an Optax `optimizer`, on the gradient of each whole batch.

    `loss(params, batch)` returns the batch's mean loss, or that and a dict of scalars.
    """

    def loss_and_aux(params, batch):
        result = loss(params, batch)
        return result if isinstance(result, tuple) else (result, {})

    @jax.jit
    def step(params, state, batch):
        (value, aux), grads = jax.value_and_grad(loss_and_aux, has_aux=True)(params, batch)
        if optimizer is None:
            params = jax.tree.map(lambda p, g: p - learning_rate * g, params, grads)
        else:
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
        return params, state, {"loss": value, **aux}, grads

    state = optimizer and optimizer.init(params)
    history, trajectory = [], [params]
    for number in range(1, steps + 1):
        params, state, values, grads = step(params, state, batch_at(number))
        line = {name: float(value) for name, value in values.items()}
        history.append(line | norms(grads, "grad_norm"))
        trajectory.append(params)
    return Reference(params, history, trajectory)


def leaves_by_name(tree):
    """NumPy leaves under paths such as "hidden/kernel", for pytrees and NNX modules alike."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): np.asarray(x)
        for path, x in jax.tree.leaves_with_path(tree)
        if not jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    }


def norms(tree, family):
    """The whole tree's norm as `family` and each layer's as `family/<layer>`, in float64."""
    squares = {}
    for name, leaf in leaves_by_name(tree).items():
        layer = name.removeprefix("params/").rsplit("/", 1)[0]
        for key in (family, f"{family}/{layer}"):
            squares[key] = squares.get(key, 0.0) + np.sum(np.square(leaf, dtype=np.float64))
    return {key: float(np.sqrt(square)) for key, square in squares.items()}


def assert_history_matches(history, expected, tolerance=TOLERANCE):
    """Every value of `expected` is in `history` at the same step."""
    assert len(history) == len(expected)
    for name in expected[0]:
        found, wanted = ([line[name] for line in lines] for lines in (history, expected))
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_params_match(model, expected, tolerance=TOLERANCE):
    """Every leaf of `expected` is in `model` under the same path."""
    found, wanted = leaves_by_name(model), leaves_by_name(expected)
    assert wanted
    for name, leaf in wanted.items():
        np.testing.assert_allclose(found[name], leaf, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_matches(result, reference, tolerance=TOLERANCE):
    """`result` is what `fit` returned."""
    assert_history_matches(result.history, reference.history, tolerance)
    assert_params_match(result.model, reference.params, tolerance)
