"""Walks, interprets and rewrites jaxprs, down through their loops, branches and calls."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util

from quadriga.train.core.primitives import cannot_enter, hidden_jaxprs, is_pallas_kernel

T = TypeVar("T")

Rule = Callable[[Any], Callable[..., Any] | None]
"""Maps an equation to a function of its inputs that replaces it, or to None to keep it."""


def open_jaxpr(program: Any) -> Any:
    """The `Jaxpr` of a program that may be a `ClosedJaxpr`."""
    return getattr(program, "jaxpr", program)


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    """The bodies of a loop, call or branch."""
    for param in equation.params.values():
        for node in param if type(param) is tuple else (param,):
            if isinstance(node, core.ClosedJaxpr | core.Jaxpr):
                yield node


def all_equations(*programs: Any) -> Iterator[Any]:
    """The programs' equations at every depth."""
    for program in programs:
        for equation in program.eqns:
            yield equation
            yield from all_equations(*inner_jaxprs(equation))


def contains(programs: Iterable[Any], *primitives: core.Primitive) -> bool:
    return any(equation.primitive in primitives for equation in all_equations(*programs))


def input_vars(equation: Any) -> list[Any]:
    """An equation's operands, without the literals."""
    return [var for var in equation.invars if isinstance(var, core.Var)]


def ranks(variables: Sequence[Any]) -> list[int]:
    return [len(getattr(var.aval, "shape", ())) for var in variables]  # A token has no shape.


def summed_size(equation: Any) -> int:
    """How many terms a `reduce_sum` or `dot_general` adds up for each number of its result."""
    params, is_sum = equation.params, equation.primitive is jax.lax.reduce_sum_p
    axes = params["axes"] if is_sum else params["dimension_numbers"][0][0]
    return int(math.prod(equation.invars[0].aval.shape[axis] for axis in axes))


def scan_carry(equation: Any) -> slice:
    """Where a scan's carry lies among its operands, between the constants and the scanned arrays.

    JAX versions state this in different params, so it is read from the ranks.
    """

    def count_scanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a > b for a, b in zip(ranks(outer), ranks(inner), strict=True))

    body = open_jaxpr(equation.params["jaxpr"])
    carried = len(equation.outvars) - count_scanned(equation.outvars, body.outvars)
    end = len(equation.invars) - count_scanned(equation.invars, body.invars)
    return slice(end - carried, end)


def interpret(
    program: Any,
    inputs: Sequence[T],
    apply: Callable[[Any, list[T]], Sequence[T]],
    constant: Callable[[Any, bool], T],
) -> list[T]:
    """Runs a jaxpr on an analysis's own kind of values, and returns its outputs.

    `apply(equation, operands)` gives results, and `constant(array, is_literal)` wraps a constant.
    """
    body = open_jaxpr(program)
    constants = itertools.zip_longest(body.constvars, getattr(program, "consts", ()))
    values = {var: constant(array, False) for var, array in constants}
    values.update(zip(body.invars, inputs, strict=True))

    def read(var: Any) -> T:
        return constant(var.val, True) if isinstance(var, core.Literal) else values[var]

    for equation in body.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, body.outvars))


def bind(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Applies the equation's primitive to other inputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def at_source_of(equation: Any) -> Any:
    """A context in which new operations get the equation's name scopes and line, for profiles."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=names)


def rewritten(function: Callable[[], T], rule: Rule, otherwise: str) -> T:
    """Calls `function` with `rule` applied to every equation outside Pallas kernels.

    Raises if the rule wants an equation that is out of reach. `otherwise` says what that would do.
    """

    def rewrite(node: Any) -> Any:
        if isinstance(node, core.Jaxpr):
            return node.replace(eqns=list(map(rewrite_equation, node.eqns)))
        if isinstance(node, core.ClosedJaxpr):
            return node.replace(jaxpr=rewrite(node.jaxpr))
        return tuple(map(rewrite, node)) if type(node) is tuple else node

    def rewrite_equation(old: Any) -> Any:
        if replacement := rule(old):
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*(var.aval for var in old.invars)).eqns
            return call.replace(invars=old.invars, outvars=old.outvars, source_info=old.source_info)
        if is_pallas_kernel(old):
            return old
        if is_wanted_inside(old):
            raise cannot_enter(old, otherwise)
        return old.replace(params={name: rewrite(param) for name, param in old.params.items()})

    def is_wanted_inside(equation: Any) -> bool:
        hidden = all_equations(*hidden_jaxprs(equation.params))
        return any(rule(inner) or is_wanted_inside(inner) for inner in hidden)

    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = core.jaxpr_as_fun(rewrite(program))()
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return result
