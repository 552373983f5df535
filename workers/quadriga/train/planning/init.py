"""Runs a task's `init`, or only traces it so that each device can make just its own shards."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from quadriga.train.core.jaxpr import all_equations, inner_jaxprs, open_jaxpr
from quadriga.train.core.keys import init_key
from quadriga.train.core.task import Task
from quadriga.train.models.layout import Leaves, ModelLayout, is_key


class InitialModel(NamedTuple):
    layout: ModelLayout
    leaves: Leaves
    """Unless `has_values`, these are stand-ins of zeros that take no memory."""
    has_values: bool
    inputs: Sequence[Any]
    """The arrays that `init` computed or closed over, which may differ between hosts."""
    make: Callable[[Sequence[jax.Array]], Leaves]
    """Maps `inputs` to the real leaves, under jit."""
    literals: Sequence[np.ndarray] = ()
    """The numbers and keys that are part of `make`, and so must be the same on every host."""


def computed_model(
    task: Task, seed: int, saved_names: Collection[str] | None = None, *, on_host: bool = False
) -> InitialModel:
    with jax.default_device("cpu") if on_host else contextlib.nullcontext():
        layout, leaves = _run_init(task, seed, saved_names)
    return with_values(layout, leaves)


def with_values(layout: ModelLayout, leaves: Leaves) -> InitialModel:
    names = list(leaves)
    return InitialModel(
        layout, leaves, True, list(leaves.values()), lambda xs: dict(zip(names, xs, strict=True))
    )


def traced_model(
    task: Task, seed: int, saved_names: Collection[str] | None = None
) -> InitialModel | None:
    """Returns None if `init` cannot be traced, because it needs real values or has a mistake."""
    layouts = []

    def run() -> Leaves:
        layout, leaves = _run_init(task, seed, saved_names)
        layouts.append(layout)
        return leaves

    try:
        program, shapes = jax.make_jaxpr(run, return_shape=True)()
    except Exception:
        return None
    constants = list(program.consts)
    arrays = [place for place, constant in enumerate(constants) if not is_key(constant)]

    def make(inputs: Sequence[jax.Array]) -> Leaves:
        given = dict(zip(arrays, inputs, strict=True))
        values = [given.get(place, constant) for place, constant in enumerate(constants)]
        results = core.jaxpr_as_fun(core.ClosedJaxpr(program.jaxpr, values))()
        return dict(zip(sorted(shapes), map(jnp.asarray, results), strict=True))

    zeros = jax.tree.map(lambda s: np.broadcast_to(np.zeros((), s.dtype), s.shape), shapes)
    inputs, keys = [constants[place] for place in arrays], filter(is_key, constants)
    literals = [*_literals(program.jaxpr), *keys]
    numbers = [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in literals]
    return InitialModel(layouts[0], zeros, False, inputs, make, numbers)


def _literals(program: Any) -> list[Any]:
    used = list(program.outvars)
    for equation in all_equations(program):
        used += equation.invars
        used += [var for body in inner_jaxprs(equation) for var in open_jaxpr(body).outvars]
    return [var.val for var in used if isinstance(var, core.Literal)]


def _run_init(
    task: Task, seed: int, saved_names: Collection[str] | None
) -> tuple[ModelLayout, Leaves]:
    # Flax raises a ValueError for sharding annotations outside a mesh, though we only read them.
    # Eager sharding stays on at first, since turning it off marks each variable, which then fits
    # no tree of labels that was made elsewhere. Any other ValueError comes again on the second try.
    try:
        model = task.init(init_key(seed))
    except ValueError:
        model = None
    if model is None:
        with nnx.use_eager_sharding(False):
            model = task.init(init_key(seed))
    layout = ModelLayout(model, saved_names)
    return layout, jax.tree.map(jnp.asarray, layout.leaves(model))
