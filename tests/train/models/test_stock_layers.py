"""Each library's stock layers, against the loop that the library's own manual would write.

Only the data's order and the random keys come from the trainer.
"""

import zlib

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from quadriga.train import Task, fit
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from tests.support.training.reference import assert_params_match, shuffled_batches

pytestmark = pytest.mark.slow

STEPS, BATCH, LENGTH, WIDTH = 3, 8, 3, 4
KEY = jax.random.key(0)
OPTIMIZER = optax.sgd(0.5, momentum=0.9)

draws = np.random.default_rng(0)
DATA = {
    "x": draws.normal(size=(16, LENGTH, WIDTH)).astype(np.float32),
    "ids": draws.integers(5, size=(16, LENGTH)),
    "y": draws.normal(size=(16, LENGTH, WIDTH)).astype(np.float32),
}


@pytest.fixture(autouse=True)
def quick_compiles():
    """Each program runs three times, on a few numbers."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def filled(shapes):
    """Values from NumPy, as compiling the initializers would take longer than the training."""
    values = np.random.default_rng(1)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return KEY
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(np.ones(leaf.shape, leaf.dtype))
        # A vector may be a variance.
        return jnp.asarray(values.uniform(-0.7 * (leaf.ndim > 1), 0.7, leaf.shape).astype("f"))

    return jax.tree.map(fill, shapes)


def steps():
    for step in range(1, STEPS + 1):
        key = microbatch_key(stream_key(0, KeyStream.TRAIN_LOSS), step, 0)
        yield shuffled_batches(DATA, BATCH)(step), key


def errors_of(outputs, y):
    """The layers stand side by side, so that a failure names the one that differs."""
    errors = {name: jnp.mean((output - y) ** 2) for name, output in outputs.items()}
    return sum(errors.values()), errors


def assert_trains_alike(init, loss, history, held_out, arrays_of, expected):
    task = Task(init, loss, DATA, eval_data=DATA, optimizer=OPTIMIZER)
    result = fit(
        task,
        quiet=True,
        steps=STEPS,
        batch_size=BATCH,
        resources={"devices": 1},
        diagnostics_every=0,
    )

    for name in held_out:
        found = [*(line[name] for line in result.history), result.metrics[f"eval/{name}"]]
        wanted = [*(errors[name] for errors in history), held_out[name]]
        np.testing.assert_allclose(found, wanted, rtol=1e-4, err_msg=name)
    assert_params_match(arrays_of(result.model), arrays_of(expected), tolerance=1e-4)
    assert not [event for event in result.events if "not trained" in event]


class NnxLayers(nnx.Module):
    def __init__(self, key):
        own = {"rngs": nnx.Rngs(key)}
        self.embedding = nnx.Embed(5, WIDTH, **own)
        self.layers = nnx.Dict(
            linear=nnx.Linear(WIDTH, WIDTH, **own),
            general=nnx.LinearGeneral((LENGTH, WIDTH), (LENGTH, WIDTH), axis=(1, 2), **own),
            einsum=nnx.Einsum("bti,io->bto", (WIDTH, WIDTH), (WIDTH,), **own),
            lora=nnx.LoRALinear(WIDTH, WIDTH, lora_rank=2, **own),
            conv=nnx.Conv(WIDTH, WIDTH, 3, **own),
            transposed=nnx.ConvTranspose(WIDTH, WIDTH, 3, **own),
            attention=nnx.MultiHeadAttention(2, WIDTH, dropout_rate=0.3, decode=False, **own),
            layer_norm=nnx.LayerNorm(WIDTH, **own),
            rms_norm=nnx.RMSNorm(WIDTH, **own),
            group_norm=nnx.GroupNorm(WIDTH, 2, **own),
            instance_norm=nnx.InstanceNorm(WIDTH, **own),
            batch_norm=nnx.BatchNorm(WIDTH, momentum=0.5, **own),
            dropout=nnx.Dropout(0.5, **own),
            prelu=nnx.PReLU(),
            lstm=nnx.RNN(nnx.OptimizedLSTMCell(WIDTH, WIDTH, **own), **own),
            gru=nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, **own), **own),
            spectral_norm=nnx.SpectralNorm(nnx.Linear(WIDTH, WIDTH, **own), **own),
            weight_norm=nnx.WeightNorm(nnx.Linear(WIDTH, WIDTH, **own), **own),
        )


def nnx_loss(model, x, ids, y):
    outputs = {name: layer(x) for name, layer in model.layers.items()}
    return errors_of(outputs | {"embedding": model.embedding(ids)}, y)


def test_nnx_layers_train_as_under_nnx_optimizer():
    start = filled(jax.eval_shape(NnxLayers, KEY))
    model = nnx.clone(start)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        grads, errors = nnx.grad(nnx_loss, has_aux=True)(model, *map(batch.get, ("x", "ids", "y")))
        optimizer.update(model, grads)
        return errors

    history = []
    model.train()
    for batch, key in steps():
        for name in ("attention", "dropout"):
            stream = model.layers[name].rngs
            stream.key[...] = jax.random.fold_in(
                key, zlib.crc32(b"layers/%b/rngs/key" % name.encode())
            )
            stream.count[...] *= 0
        history.append(step(model, optimizer, batch))
    model.eval()
    _, held_out = nnx.jit(nnx_loss)(nnx.clone(model), **DATA)

    def arrays_of(model):
        return nnx.state(model, (nnx.Param, nnx.BatchStat))

    assert_trains_alike(lambda _: start, nnx_loss, history, held_out, arrays_of, model)


class LinenLayers(nn.Module):
    @nn.compact
    def __call__(self, x, ids, train):
        return {
            "linear": nn.Dense(WIDTH)(x),
            "general": nn.DenseGeneral((LENGTH, WIDTH), axis=(1, 2))(x),
            "einsum": nn.Einsum((WIDTH, WIDTH), "bti,io->bto")(x),
            "conv": nn.Conv(WIDTH, 3)(x),
            "local": nn.ConvLocal(WIDTH, 3)(x),
            "transposed": nn.ConvTranspose(WIDTH, 3)(x),
            "embedding": nn.Embed(5, WIDTH)(ids),
            "attention": nn.MultiHeadAttention(2, dropout_rate=0.3, deterministic=not train)(x),
            "layer_norm": nn.LayerNorm()(x),
            "rms_norm": nn.RMSNorm()(x),
            "group_norm": nn.GroupNorm(2)(x),
            "instance_norm": nn.InstanceNorm()(x),
            "batch_norm": nn.BatchNorm(not train, momentum=0.5)(x),
            "dropout": nn.Dropout(0.5, deterministic=not train)(x),
            "prelu": nn.PReLU()(x),
            "lstm": nn.RNN(nn.OptimizedLSTMCell(WIDTH))(x),
            "gru": nn.RNN(nn.GRUCell(WIDTH))(x),
            "spectral_norm": nn.SpectralNorm(nn.Dense(WIDTH))(x, update_stats=train),
            "weight_norm": nn.WeightNorm(nn.Dense(WIDTH))(x),
        }


def linen_loss(variables, x, ids, y, rng, train):
    outputs, state = LinenLayers().apply(
        variables, x, ids, train, rngs={"dropout": rng}, mutable=["batch_stats"]
    )
    return *errors_of(outputs, y), state


def test_linen_layers_train_as_in_a_loop_over_their_collections():
    variables = filled(
        jax.eval_shape(lambda: LinenLayers().init(KEY, DATA["x"], DATA["ids"], False))
    )

    @jax.jit
    def step(variables, state, batch, key):
        def loss(params):
            value, *rest = linen_loss(variables | {"params": params}, **batch, rng=key, train=True)
            return value, rest

        grads, (errors, changed) = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = OPTIMIZER.update(grads, state)
        return (
            {"params": optax.apply_updates(variables["params"], updates)} | changed,
            state,
            errors,
        )

    trained, state, history = variables, OPTIMIZER.init(variables["params"]), []
    for batch, key in steps():
        trained, state, errors = step(trained, state, batch, key)
        history.append(errors)
    held_out = jax.jit(lambda v: linen_loss(v, **DATA, rng=KEY, train=False)[1])(trained)

    assert_trains_alike(lambda _: variables, linen_loss, history, held_out, dict, trained)


class EquinoxLayers(eqx.Module):
    by_position: dict
    by_channel: dict
    stateful: dict
    embedding: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    rotary: eqx.nn.RotaryPositionalEmbedding
    dropout: eqx.nn.Dropout
    lstm: eqx.nn.LSTMCell
    gru: eqx.nn.GRUCell
    spectral_norm: eqx.nn.SpectralNorm
    temperature: float = 2.0

    def __init__(self, key):
        self.by_position = {
            "linear": eqx.nn.Linear(WIDTH, WIDTH, key=key),
            "mlp": eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, key=key),
            "layer_norm": eqx.nn.LayerNorm(WIDTH),
            "rms_norm": eqx.nn.RMSNorm(WIDTH),
            "prelu": eqx.nn.PReLU(),
            "weight_norm": eqx.nn.WeightNorm(eqx.nn.Linear(WIDTH, WIDTH, key=key)),
        }
        self.by_channel = {
            "conv": eqx.nn.Conv1d(WIDTH, WIDTH, 3, padding=1, key=key),
            "transposed": eqx.nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1, key=key),
            "group_norm": eqx.nn.GroupNorm(2, WIDTH),
            "pool": eqx.nn.MaxPool1d(3, padding=1),
        }
        self.stateful = {
            mode: eqx.nn.BatchNorm(WIDTH, "batch", momentum=0.5, mode=mode)
            for mode in ("batch", "ema")
        }
        self.embedding = eqx.nn.Embedding(5, WIDTH, key=key)
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, key=key)
        self.rotary = eqx.nn.RotaryPositionalEmbedding(WIDTH)
        self.dropout = eqx.nn.Dropout(0.5)
        self.lstm = eqx.nn.LSTMCell(WIDTH, WIDTH, key=key)
        self.gru = eqx.nn.GRUCell(WIDTH, WIDTH, key=key)
        self.spectral_norm = eqx.nn.SpectralNorm(self.by_position["linear"], "weight", key=key)

    def __call__(self, x, ids, key, state):
        outputs = {name: jax.vmap(layer)(x) for name, layer in self.by_position.items()}
        outputs |= {name: layer(x.T).T for name, layer in self.by_channel.items()}
        for mode, layer in self.stateful.items():
            normalized, state = layer(x.T, state)
            outputs[f"batch_norm_{mode}"] = normalized.T
        outputs["spectral_norm"], state = self.spectral_norm(x[0], state)
        outputs["spectral_norm"] = outputs["spectral_norm"][None]
        return outputs | {
            "embedding": jax.vmap(self.embedding)(ids) / self.temperature,
            "attention": self.attention(self.rotary(x), x, x),
            "dropout": self.dropout(x, key=key),
            "lstm": self.lstm(x[0], (x[1], x[2]))[0][None],
            "gru": self.gru(x[0], x[1])[None],
        }, state


def equinox_loss(pair, x, ids, y, rng):
    model, state = pair
    each = jax.vmap(model, in_axes=(0, 0, 0, None), out_axes=(0, None), axis_name="batch")
    outputs, state = each(x, ids, jax.random.split(rng, len(x)), state)
    return *errors_of(outputs, y), state


def test_equinox_layers_train_as_under_filter_grad():
    start = filled(eqx.filter_eval_shape(eqx.nn.make_with_state(EquinoxLayers), KEY))

    @eqx.filter_jit
    def step(model, state, optimizer_state, batch, key):
        def loss(model):
            value, *rest = equinox_loss((model, state), **batch, rng=key)
            return value, rest

        grads, (errors, new_state) = eqx.filter_grad(loss, has_aux=True)(model)
        updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state)
        return eqx.apply_updates(model, updates), new_state, optimizer_state, errors

    (model, state), history = start, []
    optimizer_state = OPTIMIZER.init(eqx.filter(model, eqx.is_inexact_array))
    for batch, key in steps():
        model, state, optimizer_state, errors = step(model, state, optimizer_state, batch, key)
        history.append(errors)
    trained = eqx.nn.inference_mode(model), state
    held_out = eqx.filter_jit(equinox_loss)(trained, **DATA, rng=KEY)[1]

    def arrays_of(pair):
        return eqx.filter(pair, eqx.is_array)

    assert_trains_alike(lambda _: start, equinox_loss, history, held_out, arrays_of, trained)
