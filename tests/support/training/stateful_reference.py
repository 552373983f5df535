"""The plain single-device loop for models with mutable state and dropout.

Only the keys come from the trainer, since masks can be compared only when drawn from the same.
"""

import zlib

import jax
import numpy as np
from flax import nnx

from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from tests.support.training.reference import Reference, norms


def train_with_state(params, state, loss, batch_at, steps, *, microbatches, learning_rate=0.1):
    """SGD, one microbatch at a time. The result's `params` are the pair (params, state).

    `loss(params, state, microbatch, key)` returns the mean loss and the new state.
    """
    gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))
    history, trajectory = [], [(params, state)]
    for step in range(1, steps + 1):
        parts = []
        for index in range(microbatches):
            rows = {name: np.split(x, microbatches)[index] for name, x in batch_at(step).items()}
            key = microbatch_key(stream_key(0, KeyStream.TRAIN_LOSS), step, index)
            parts.append(gradient(params, state, rows, key))
        (value, state), grads = jax.tree.map(lambda *xs: np.mean(xs, axis=0), *parts)
        params = jax.tree.map(lambda p, g: np.asarray(p) - learning_rate * g, params, grads)
        history.append({"loss": float(value)} | norms(grads, "grad_norm"))
        trajectory.append((params, state))
    return Reference((params, state), history, trajectory)


def train_nnx(model, loss, batch_at, steps, *, microbatches):
    """The same for an NNX module with BatchNorm and one `dropout`. `params` is the module."""
    graph, params, statistics, streams = nnx.split(model, nnx.Param, nnx.BatchStat, nnx.RngState)

    def pure_loss(params, statistics, batch, key):
        model = nnx.merge(graph, params, statistics, streams, copy=True)
        dropout_key = jax.random.fold_in(key, zlib.crc32(b"dropout/rngs/key"))
        model.dropout.rngs = nnx.RngStream(dropout_key, tag="dropout")
        return loss(model, batch), nnx.state(model, nnx.BatchStat)

    result = train_with_state(
        params, statistics, pure_loss, batch_at, steps, microbatches=microbatches
    )
    trained = nnx.merge(graph, *result.params, streams, copy=True)
    trained.eval()
    return result._replace(params=trained)
