"""The model before its first step: computed at once, or only traced, to be made in its shards."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from quadriga.train.core.jaxpr import inner_jaxprs
from quadriga.train.core.keys import init_key
from quadriga.train.core.task import Task
from quadriga.train.models.layout import Leaves, ModelLayout, is_key


class InitialModel(NamedTuple):
    layout: ModelLayout
    leaves: Leaves
    """Zeros that take no memory, unless `has_values`."""
    has_values: bool
    inputs: Sequence[Any]
    """The arrays that `init` brought with it, which may differ between hosts."""
    make: Callable[[Sequence[jax.Array]], Leaves]
    """Maps `inputs` to the real leaves, under jit."""
    literals: Sequence[np.ndarray] = ()
    """The numbers and keys that are part of `make`, and so must be the same on every host."""


def computed_model(
    task: Task, seed: int, saved_names: Collection[str] | None = None, *, on_host: bool = False
) -> InitialModel:
    with jax.default_device("cpu") if on_host else contextlib.nullcontext():
        layout, leaves = _run_init(task, seed, saved_names)
    names = list(leaves)
    return InitialModel(
        layout, leaves, True, list(leaves.values()), lambda xs: dict(zip(names, xs, strict=True))
    )


def traced_model(
    task: Task, seed: int, saved_names: Collection[str] | None = None
) -> InitialModel | None:
    """None for an `init` that needs real values, or that is wrong."""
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
        leaves: Leaves = jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))
        return leaves

    hollow = jax.tree.map(lambda s: np.broadcast_to(np.zeros((), s.dtype), s.shape), shapes)
    inputs, keys = [constants[place] for place in arrays], filter(is_key, constants)
    literals = [*_literals(program.jaxpr), *keys]
    numbers = [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in literals]
    return InitialModel(layouts[0], hollow, False, inputs, make, numbers)


def _literals(program: Any) -> Iterator[Any]:
    body = getattr(program, "jaxpr", program)
    used = [*body.outvars, *(var for equation in body.eqns for var in equation.invars)]
    yield from (var.val for var in used if isinstance(var, core.Literal))
    for equation in body.eqns:
        for inner in inner_jaxprs(equation):
            yield from _literals(inner)


def _run_init(
    task: Task, seed: int, saved_names: Collection[str] | None
) -> tuple[ModelLayout, Leaves]:
    try:
        model = task.init(init_key(seed))
    except ValueError as error:
        if "mesh context" not in str(error):
            raise
        # Flax wants a mesh for annotations, which are only read here. The switch is not always on,
        # since it marks each variable, which then fits no tree of labels that was made elsewhere.
        with nnx.use_eager_sharding(False):
            model = task.init(init_key(seed))
    layout = ModelLayout(model, saved_names)
    return layout, jax.tree.map(jnp.asarray, layout.leaves(model))
