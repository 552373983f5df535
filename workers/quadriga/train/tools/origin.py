"""Follows a bad loss back through the forward pass to where it starts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from quadriga.train.core.jaxpr import input_vars
from quadriga.train.core.norms import is_real
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.objective import Batch

Loss = Callable[[Leaves, Batch], jax.Array]

ABNORMAL_FACTOR = 10.0
_LARGEST = float(np.finfo(np.float32).max)


class Origin(NamedTuple):
    field: str | None
    """The batch field that is already abnormal, if one is."""
    layer: str | None
    """The first layer whose result is abnormal, or the last one before that happens."""
    operation: str | None


def find_origin(
    loss: Loss, leaves: Leaves, layer_of: Mapping[str, str], suspect: Batch, healthy: list[Batch]
) -> Origin | None:
    """Finds the first abnormal value that leads to the loss. Returns None if the loss is normal.

    A value is abnormal if it is not finite, or far larger than for any healthy example.
    """
    with jax.disable_jit():  # Inlines the model's jitted functions, so that their values show.
        traced = jax.make_jaxpr(loss)(leaves, suspect)
    program = traced.jaxpr
    made_by = {var: equation for equation in program.eqns for var in equation.outvars}
    variables = [var for var in (*program.invars, *made_by) if is_real(var.aval)]

    def sizes(batch: Batch) -> np.ndarray:
        return _sizes(traced, variables, jax.tree.leaves((leaves, batch)))

    usual = np.max([sizes(batch) for batch in healthy], axis=0) if healthy else _LARGEST / 100
    found = sizes(suspect)
    is_abnormal = found > ABNORMAL_FACTOR * usual
    abnormal = {v: size for v, size, bad in zip(variables, found, is_abnormal, strict=True) if bad}

    chain, candidates = [], list(program.outvars)
    while bad := [var for var in candidates if isinstance(var, core.Var) and var in abnormal]:
        chain.append(max(bad, key=abnormal.__getitem__))
        candidates = made_by[chain[-1]].invars if chain[-1] in made_by else []
    if not chain:
        return None
    layers = [layer_of.get(name) for name in sorted(leaves)]
    latest = _latest_layers(program, dict(zip(program.invars, layers, strict=False)))
    fields = dict(zip(program.invars[len(leaves) :], sorted(suspect), strict=True))
    start = chain[-1]
    return Origin(
        field=fields.get(start),
        layer=next((latest[var] for var in reversed(chain) if var in latest), None),
        operation=made_by[start].primitive.name if start in made_by else None,
    )


def forward_order(loss: Loss, leaves: Leaves, batch: Batch) -> list[str]:
    """Lists the leaves in the order in which the loss first uses them."""
    with jax.disable_jit():
        program = jax.make_jaxpr(loss)(leaves, batch).jaxpr
    names = dict(zip(program.invars, sorted(leaves), strict=False))
    used = (var for equation in program.eqns for var in input_vars(equation))
    return list(dict.fromkeys(names[var] for var in used if var in names))


def _sizes(traced: Any, variables: Sequence[Any], inputs: Sequence[Any]) -> np.ndarray:
    """Gives each variable's largest magnitude. NaN ranks above infinity, which masks may hold."""
    program = traced.jaxpr
    opened = program.replace(outvars=variables, debug_info=program.debug_info.with_unknown_names())
    values = core.jaxpr_as_fun(core.ClosedJaxpr(opened, traced.consts))(*inputs)
    largest = [np.abs(np.asarray(value, jnp.float32)).max(initial=0) for value in values]
    return np.nan_to_num(np.array(largest, np.float64), nan=math.inf, posinf=_LARGEST)


def _latest_layers(program: Any, parameters: Mapping[Any, str | None]) -> dict[Any, str]:
    """Maps each variable to the last layer whose parameters went into it."""
    latest = {var: layer for var, layer in parameters.items() if layer}
    order: dict[str, int] = {}
    for equation in program.eqns:
        layers = [latest[var] for var in input_vars(equation) if var in latest]
        for layer in layers:
            order.setdefault(layer, len(order))
        if layers:
            latest |= dict.fromkeys(equation.outvars, max(layers, key=order.__getitem__))
    return latest
