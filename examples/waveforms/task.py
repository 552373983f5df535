"""An Equinox model with BatchNorm and dropout tells noisy sine, square and sawtooth waves apart."""

import equinox as eqx
import jax
import numpy as np
import optax

from quadriga.train import Task

SAMPLES, CHANNELS, SHAPES = 64, 16, 3


class Classifier(eqx.Module):
    conv: eqx.nn.Conv1d
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear
    temperature: float = 0.5  # A Python number, so it is not trained.

    def __init__(self, key: jax.Array):
        conv_key, head_key = jax.random.split(key)
        self.conv = eqx.nn.Conv1d(1, CHANNELS, 9, use_bias=False, key=conv_key)
        self.norm = eqx.nn.BatchNorm(CHANNELS, "batch", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(CHANNELS, SHAPES, key=head_key)

    def __call__(self, signal: jax.Array, key: jax.Array, state: eqx.nn.State):
        features, state = self.norm(self.conv(signal[None]), state)
        pooled = self.dropout(jax.nn.relu(features).max(axis=1), key=key)
        return self.head(pooled) / self.temperature, state


def loss(model_and_state, signal, shape, rng):
    model, state = model_and_state
    on_batch = jax.vmap(model, in_axes=(0, 0, None), out_axes=(0, None), axis_name="batch")
    logits, state = on_batch(signal, jax.random.split(rng, len(signal)), state)
    nll = optax.softmax_cross_entropy_with_integer_labels(logits, shape)
    return nll.mean(), {"accuracy": logits.argmax(axis=1) == shape}, state


def waves(count: int, noise: float, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    shape, cycles = rng.integers(SHAPES, size=count), rng.uniform(2, 4, (count, 1))
    phase = (rng.random((count, 1)) + cycles * np.linspace(0, 1, SAMPLES)) % 1
    clean = np.choose(
        shape[:, None], [np.sin(2 * np.pi * phase), np.sign(phase - 0.5), 2 * phase - 1]
    )
    return {"signal": clean + noise * rng.normal(size=clean.shape), "shape": shape}


def build(noise: float = 0.2) -> Task:
    return Task(
        init=eqx.nn.make_with_state(Classifier),
        loss=loss,
        train_data=waves(4096, noise, seed=0),
        eval_data=waves(512, noise, seed=1),
    )
