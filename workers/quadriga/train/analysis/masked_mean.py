"""Finds the weight of a plain loss such as `(errors * mask).sum() / mask.sum()`.

Microbatches that are weighted by that denominator give the loss of the whole batch, as
`Mean(errors, weight=mask)` does. Weighted alike, they would give one that depends on the cut.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from quadriga.train.core.jaxpr import at_source_of, bind
from quadriga.train.core.metrics import Mean, Metric
from quadriga.train.core.norms import is_inexact
from quadriga.train.models.layout import Leaves

LARGEST_GUARD = 0.01
"""More than this, added to a count, is smoothing, which no weighting makes exact."""

_RETYPINGS = {"convert_element_type", "copy", "stop_gradient", "reshape", "squeeze", "pvary"}
_KEEP_A_COUNT = {*_RETYPINGS, "max", "add", "mul", "div", "select_n"}
_KEEP_A_RATIO = {*_RETYPINGS, "broadcast_in_dim", "reduce_sum", "neg", "add", "sub", "select_n"}


class _Value(NamedTuple):
    array: Any
    identity: Hashable
    """Equal for values that are computed alike."""
    from_batch: bool = False
    has_gradient: bool = False
    as_count: "_Value | None" = None
    """The sum over the batch that this is, but for constant factors and guards against 0."""
    divided_by: "_Value | None" = None
    """The count that divides every part of this that comes from the batch."""
    if_one: Any = None
    """Of a count or a ratio: its part that comes from the batch, if the count were 1."""
    follows_ratio: bool = False
    """Whether a division by a count went into it."""


def with_denominator(
    function: Callable[[Leaves, dict[str, Any]], tuple[Any, dict[str, Any], Leaves]],
    leaves: Leaves,
    batch: dict[str, Any],
) -> tuple[Any, dict[str, Any], Leaves, dict[str, Any]]:
    """`function`'s loss, metrics and state, and the weights of the metrics that have their own.

    The loss becomes a `Mean` if a count divides it.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(leaves, batch)
    inputs = [_Value(leaves[n], object(), has_gradient=True) for n in sorted(leaves)]
    inputs += [_Value(batch[name], object(), from_batch=True) for name in sorted(batch)]
    outputs = _replay(program, inputs, {})
    tree = jax.tree.structure(shapes)
    loss, metrics, state = jax.tree.unflatten(tree, [out.array for out in outputs])
    ratio, followed, _ = jax.tree.unflatten(tree, outputs)
    if isinstance(ratio, Metric) or not ratio.divided_by:
        return loss, metrics, state, {}
    count, examples = ratio.divided_by.array, len(next(iter(batch.values())))
    weights = {
        name: value.divided_by.array if value.divided_by else examples
        for name, value in followed.items()
        if not isinstance(value, Metric) and (value.divided_by or not value.follows_ratio)
    }
    # Examples may add to the loss without counting, as negatives do in detection.
    mean = Mean(loss, count)
    mean.parts = (mean.total + jnp.where(count == 0, ratio.if_one, 0), mean.weight)
    return mean, metrics, state, weights


def _replay(program: Any, inputs: Sequence[_Value], identities: dict[Any, int]) -> list[_Value]:
    body = program.jaxpr
    constants = [_Value(constant, object()) for constant in program.consts]
    values: dict[Any, _Value] = dict(
        zip([*body.constvars, *body.invars], [*constants, *inputs], strict=True)
    )

    def read(var: Any) -> _Value:
        if not isinstance(var, core.Literal):
            return values[var]
        return _Value(var.val, object() if np.ndim(var.val) else str(np.asarray(var.val)))

    for equation in body.eqns:
        operands = [read(var) for var in equation.invars]
        with at_source_of(equation):
            if equation.primitive.name == "jit":
                results = _replay(equation.params["jaxpr"], operands, identities)
            else:
                results = _apply(equation, operands, identities)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in body.outvars]


def _apply(equation: Any, operands: list[_Value], identities: dict[Any, int]) -> list[_Value]:
    name, arrays = equation.primitive.name, [operand.array for operand in operands]
    divides_by_count = name == "div" and operands[1].as_count is not None
    if divides_by_count:
        # A microbatch that counts for nothing must not turn the others' gradient into NaN.
        arrays[1] = jnp.where(arrays[1] == 0, jnp.ones_like(arrays[1]), arrays[1])
    recipe = (name, tuple(equation.params.items()), *(operand.identity for operand in operands))
    identity = identities.setdefault(recipe, len(identities))
    from_batch = any(operand.from_batch for operand in operands)
    has_gradient = name != "stop_gradient" and any(operand.has_gradient for operand in operands)
    follows_ratio = divides_by_count or any(operand.follows_ratio for operand in operands)
    results = [
        _Value(
            array,
            (identity, place),
            from_batch,
            has_gradient and is_inexact(var.aval),
            follows_ratio=follows_ratio,
        )
        for place, (array, var) in enumerate(
            zip(bind(equation, arrays), equation.outvars, strict=True)
        )
    ]
    if len(results) != 1:
        return results
    (result,) = results
    terms = [x for x in (operands[1:] if name == "select_n" else operands) if x.from_batch]
    divides_by_batch = name == "div" and operands[1].from_batch
    is_of_count = len(terms) == 1 and terms[0].as_count is not None
    if name == "reduce_sum" and from_batch and not (result.has_gradient or jnp.ndim(result.array)):
        result = result._replace(as_count=result, if_one=jnp.ones_like(result.array))
    elif is_of_count and _keeps_a_count(equation) and not (divides_by_batch or result.has_gradient):
        (if_one,) = bind(equation, [x.if_one if x is terms[0] else x.array for x in operands])
        result = result._replace(as_count=terms[0].as_count, if_one=if_one)
    if count := _denominator(name, operands, terms):
        (if_one,) = bind(equation, _if_one(name, operands, divides_by_count))
        result = result._replace(as_count=None, divided_by=count, if_one=if_one)
    return [result]


def _keeps_a_count(equation: Any) -> bool:
    literals = [var.val for var in equation.invars if isinstance(var, core.Literal)]
    name = equation.primitive.name
    return name in _KEEP_A_COUNT and not (
        name == "add" and np.any(np.abs(literals) > LARGEST_GUARD)
    )


def _if_one(name: str, operands: list[_Value], divides_by_count: bool) -> list[Any]:
    """The operands that give a ratio's `if_one`. A term such as a regulariser is left out."""
    if divides_by_count:
        return [operands[0].array, operands[1].if_one]
    first_term = {"add": 0, "sub": 0, "select_n": 1}.get(name, len(operands))
    return [
        x.if_one if x.divided_by else x.array if place < first_term else jnp.zeros_like(x.array)
        for place, x in enumerate(operands)
    ]


def _denominator(name: str, operands: list[_Value], terms: list[_Value]) -> _Value | None:
    """`terms` are the operands that come from the batch, but for a condition."""
    ratios = [term.divided_by for term in terms if term.divided_by]
    if name == "div" and operands[1].from_batch:
        return None if ratios else operands[1].as_count
    if name in ("mul", "div"):
        return ratios[0] if len(ratios) == 1 else None
    is_shared = len(ratios) == len(terms) and len({count.identity for count in ratios}) == 1
    return ratios[0] if name in _KEEP_A_RATIO and is_shared else None
