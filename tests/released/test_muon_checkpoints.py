"""Checkpoints of 0.1.0 with averaged weights and Muon state open, and their jobs go on."""

import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

from quadriga.train import fit, load_params
from quadriga.train.checkpoints.loading import find_checkpoint
from quadriga.train.checkpoints.reading import Contents, read_whole
from tests.released.muon_checkpoints import make
from tests.support.training.reference import leaves_by_name

MUON, ADAM = (f"inner_states/{side}/inner_state/0" for side in ("muon", "adam"))
MATRICES = {
    **{f"attend/{part}/kernel": ((0,), (1, 2)) for part in ("query", "key", "value")},
    "attend/out/kernel": ((0, 1), (2,)),
    "mix": ((1,), (2,)),
    "b": ((0,), (1,)),
}


def unpacked(name, folder):
    shutil.unpack_archive(Path(make.__file__).with_name(f"{name}.tar.gz"), folder, filter="data")
    return folder


def state_in(folder):
    state = Contents(*find_checkpoint(folder)).state()
    return {part: {n: read_whole(x) for n, x in named.items()} for part, named in state.items()}


@functools.cache
def loss_and_gradient():
    """Of the whole data, which is also each step's batch, for weights by name."""
    shapes = jax.eval_shape(lambda: make.Net(jax.random.key(0)))
    names, structure = (
        list(leaves_by_name(jax.tree.map(lambda _: 0, shapes))),
        jax.tree.structure(shapes),
    )

    def loss(params):
        return make.loss(jax.tree.unflatten(structure, [params[n] for n in names]), make.X, make.Y)

    return jax.jit(jax.value_and_grad(loss))


@jax.jit
def muons_step(params, grads, momentum):
    axes = {name: MuonDimensionNumbers(*MATRICES[name]) for name in params}
    muon = optax.contrib.muon(0.02, weight_decay=0.1, muon_weight_dimension_numbers=axes)
    state = muon.init(params)
    first, *rest = state.inner_states["muon"].inner_state
    inner = (first._replace(count=np.int32(make.STEPS), mu=momentum), *rest)
    state.inner_states["muon"] = state.inner_states["muon"]._replace(inner_state=inner)
    return optax.apply_updates(params, muon.update(grads, state, params)[0])


@pytest.mark.parametrize("name", make.LAYOUTS)
def test_the_averaged_weights_open_as_they_were_evaluated(name, tmp_path):
    _, manifest = find_checkpoint(unpacked(name, tmp_path))
    averaged = leaves_by_name(load_params(tmp_path, ema=True))
    (recorded,) = manifest.evaluation.values()
    assert loss_and_gradient()(averaged)[0] == pytest.approx(recorded, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", make.LAYOUTS)
def test_the_job_goes_on_with_its_average_and_its_momentum(name, tmp_path):
    before = state_in(unpacked(name, tmp_path))
    keys = make.JOB | make.LAYOUTS[name]
    fit(make.TASK, steps=make.STEPS + 1, checkpoints=tmp_path, quiet=True, **keys)
    after = state_in(tmp_path)
    was, now = before["optimizer"], after["optimizer"]
    _, grads = loss_and_gradient()(before["model"])
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-6)

    share = 0.1 / (1 - 0.9 ** (make.STEPS + 1))
    for leaf, average in before["ema"].items():
        close(after["ema"][leaf], average + share * (after["model"][leaf] - average))

    # A momentum that changes sides keeps its value, once each side has corrected its bias.
    to_adam = (1 - 0.9**make.STEPS) / (1 - 0.95**make.STEPS)
    was[f"{MUON}/mu/b"] = was[f"{ADAM}/mu/b"] / to_adam
    was[f"{ADAM}/mu/stretch"] = was[f"{MUON}/mu/stretch"] * to_adam
    for leaf, grad in grads.items():
        side, decay = (MUON, 0.95) if leaf in MATRICES else (ADAM, 0.9)
        close(now[f"{side}/mu/{leaf}"], decay * was[f"{side}/mu/{leaf}"] + (1 - decay) * grad)

    params, matrix_grads = ({n: tree[n] for n in MATRICES} for tree in (before["model"], grads))
    momentum = {leaf: was[f"{MUON}/mu/{leaf}"] for leaf in MATRICES}
    for leaf, expected in muons_step(params, matrix_grads, momentum).items():
        close(after["model"][leaf], expected, atol=1e-5)
    longest = np.abs(after["model"]["stretch"] - before["model"]["stretch"]).max()
    assert 0.2 < longest / 0.008 < 1.2
