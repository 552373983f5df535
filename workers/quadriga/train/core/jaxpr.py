"""Replaces operations in a traced function, however deep in loops and calls they stand."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util

T = TypeVar("T")

CALLS = {"jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"}
"""The primitives that run one inner program on their operands."""
_KEEP_VALUES = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"),
    *("stop_gradient", "name", "pvary", "sharding_constraint", "reshard", "device_put"),
    "optimization_barrier",
}

Rule = Callable[[Any], Callable[..., Any] | None]
"""Maps an equation to a function of its inputs that stands in for it, or to None."""


def rewritten(function: Callable[[], T], rule: Rule) -> T:
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = core.jaxpr_as_fun(_rewrite(program, rule))()
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return result


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    """The bodies of a loop, call or branch."""
    for param in equation.params.values():
        for node in param if type(param) is tuple else (param,):
            if isinstance(node, core.ClosedJaxpr | core.Jaxpr):
                yield node


def contains(equation: Any, *primitives: str) -> bool:
    """Whether it, or anything inside it, is one of these."""
    inner = (inner for program in inner_jaxprs(equation) for inner in program.eqns)
    return equation.primitive.name in primitives or any(contains(e, *primitives) for e in inner)


def scan_carry(equation: Any) -> slice:
    """Where a scan's carry lies among its operands, between the constants and the stacks."""
    body = equation.params["jaxpr"]

    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(len(getattr(var.aval, "shape", ())) > len(aval.shape) for var, aval in pairs)

    carried = len(equation.outvars) - count_stacked(equation.outvars, body.out_avals)
    end = len(equation.invars) - count_stacked(equation.invars, body.in_avals)
    return slice(end - carried, end)


def passed_through(program: Any, inputs: Sequence[T | None]) -> list[T | None]:
    """For each result, the one of `inputs` that it merely is. None for one that is computed."""
    body = getattr(program, "jaxpr", program)
    # A loop's or a branch's own operands come first.
    known = dict(zip(body.invars, inputs[len(inputs) - len(body.invars) :], strict=True))

    def read(var: Any) -> T | None:
        return known.get(var) if isinstance(var, core.Var) else None

    for equation in body.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in CALLS or name in ("scan", "while", "cond", "shard_map"):
            test = equation.params.get("cond_jaxpr")
            ways = [passed_through(p, operands) for p in inner_jaxprs(equation) if p is not test]
        elif name == "select_n":
            ways = [[case] for case in operands[1:]]
        else:
            ways = [operands] if name in _KEEP_VALUES else []
        for var, found in zip(equation.outvars, zip(*ways, strict=True), strict=False):
            known[var] = found[0] if len(set(found)) == 1 else None
    return list(map(read, body.outvars))


def bind(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    """Applies the equation's operation to other inputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def at_source_of(equation: Any) -> Any:
    """Keeps the model's own names and lines, which a profile shows."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=names)


def _rewrite(node: Any, rule: Rule) -> Any:
    """Takes a program, or any parameter of an equation, since those may hold programs."""
    if isinstance(node, core.Jaxpr):
        return node.replace(eqns=[_rewrite_equation(equation, rule) for equation in node.eqns])
    if isinstance(node, core.ClosedJaxpr):
        return node.replace(jaxpr=_rewrite(node.jaxpr, rule))
    return tuple(_rewrite(item, rule) for item in node) if type(node) is tuple else node


def _rewrite_equation(equation: Any, rule: Rule) -> Any:
    replacement = rule(equation)
    if replacement is None:
        if equation.primitive.name == "pallas_call":  # A kernel is exactly as its author meant.
            return equation
        return equation.replace(params={k: _rewrite(v, rule) for k, v in equation.params.items()})
    (call,) = jax.make_jaxpr(jax.jit(replacement))(*(var.aval for var in equation.invars)).eqns
    return call.replace(
        invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info
    )
