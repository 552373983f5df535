"""Learns what a loss does by tracing it, without running or compiling anything."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.partial_eval import dce_jaxpr

from quadriga.train.analysis.flops import count_flops
from quadriga.train.core import primitives
from quadriga.train.core.errors import TaskError, definition_of
from quadriga.train.core.jaxpr import contains, inner_jaxprs, interpret, open_jaxpr
from quadriga.train.core.task import Task
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.objective import Batch, LossResult, Objective, PlainLoss

T = TypeVar("T")

_MARKERS = primitives.primitive_set(
    "name sharding_constraint reshard device_put optimization_barrier"
)
_KEEP_VALUES = primitives.IDENTITIES | primitives.RESHAPES | _MARKERS


class KeptTracerError(TaskError):
    """The loss uses an array from a trace that has ended, which JAX does not always notice."""


class LossTrace(NamedTuple):
    result: LossResult
    """The shapes of what the loss returns."""
    reached: frozenset[str]
    """The parameters that a gradient can reach."""
    axis_name: str | None
    """The axis of the loss's own collectives, if it calls any."""
    flops: int
    has_remat: bool
    program: Any
    """The jaxpr. Its first inputs are the differentiated leaves, sorted by name."""
    differentiated: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        return isinstance(self.result.loss, PlainLoss)


def trace_loss(
    task: Task,
    objective: Objective,
    leaves: Leaves,
    batch: Batch,
    devices: int,
    *,
    train: bool,
    differentiate: Collection[str] = (),
) -> LossTrace:
    """Traces the loss, and its gradient with respect to the leaves in `differentiate`."""
    primitives.check_jax_primitives()

    def trace(axis_name: str | None) -> LossTrace:
        reached: set[str] = set()

        def forward(params: Leaves, leaves: Leaves, batch: Batch, key: Any, step: Any) -> Any:
            watched = _watch_gradients(params, reached) if params else {}
            result = objective(leaves | watched, batch, key, step, train=train)
            return result.loss.total, result

        function = jax.grad(forward, has_aux=True) if differentiate else forward
        axis_env = [(axis_name, devices)] if axis_name else None
        params = {name: leaves[name] for name in differentiate}
        program, (_, result) = jax.make_jaxpr(function, axis_env=axis_env, return_shape=True)(
            params, leaves, batch, jax.eval_shape(jax.random.key, 0), np.int32(1)
        )
        if any(isinstance(constant, jax.core.Tracer) for constant in program.consts):
            raise KeptTracerError(
                f"{definition_of(task.loss)}: the loss uses an array that was made while init was "
                "traced, and then kept in a cache or a global. Make it with NumPy, or before the "
                "task is returned."
            )
        has_remat = contains([program], primitives.REMAT)
        flops, names = count_flops(program), tuple(sorted(params))
        return LossTrace(result, frozenset(reached), axis_name, flops, has_remat, program, names)

    return with_loss_axis(task, trace)


def leaves_read(
    objective: Objective, leaves: Leaves, batch: Batch, axis_env: Any, *, train: bool
) -> set[str]:
    """The leaves on which the value of the loss depends."""

    def loss(leaves: Leaves, batch: Batch) -> Any:
        return objective(leaves, batch, jax.random.key(0), jnp.int32(1), train=train).loss.total

    _, are_used = dce_jaxpr(jax.make_jaxpr(loss, axis_env=axis_env)(leaves, batch).jaxpr, [True])
    return {name for name, is_used in zip(sorted(leaves), are_used, strict=False) if is_used}


def parameters_written(
    objective: Objective, leaves: Leaves, batch: Batch, axis_env: Any
) -> set[str]:
    """Finds the NNX parameters that the loss overwrites. The loss must have been traced before."""
    if not objective.replaced:
        return set()
    program, after = jax.make_jaxpr(objective.leaves_after, axis_env=axis_env, return_shape=True)(
        leaves, batch, jax.random.key(0), jnp.int32(1)
    )
    sources = _passed_through(program, [*sorted(leaves), *[None] * (len(batch) + 2)])
    written = {name for name, source in zip(sorted(after), sources, strict=True) if source != name}
    return written & objective.replaced


def _passed_through(program: Any, inputs: Sequence[str | None]) -> list[str | None]:
    """Names the input that each result is a copy of, or gives None if it is computed."""

    def apply(equation: Any, operands: list[str | None]) -> list[str | None]:
        primitive, count = equation.primitive, len(equation.outvars)
        if primitive is jax.lax.while_p:
            ways = [_passed_through(equation.params["body_jaxpr"], operands)]
        elif primitive in primitives.CALLS | primitives.CONTROL_FLOW:
            ways = [_passed_through(body, operands) for body in inner_jaxprs(equation)]
        elif primitive is jax.lax.select_n_p:
            ways = [[case] for case in operands[1:]]
        else:
            ways = [operands[:count] if primitive in _KEEP_VALUES else [None] * count]
        return [found[0] if len(set(found)) == 1 else None for found in zip(*ways, strict=True)]

    # A loop's or a branch's own operands, such as its condition's, precede those of its body.
    own = len(inputs) - len(open_jaxpr(program).invars)
    return interpret(program, inputs[own:], apply, lambda *_: None)


def with_loss_axis(task: Task, run: Callable[[str | None], T]) -> T:
    """Calls `run(None)`; if the loss then asks for an axis, calls `run` with that axis's name."""
    try:
        return run(None)
    except NameError as error:
        # JAX gives the axis's name nowhere but in this text.
        unbound = re.search(r"unbound axis name: (\S+?)\.?(\s|$)", str(error), re.IGNORECASE)
        if not unbound:
            raise
    if task.axis_name not in (None, unbound[1]):
        raise TaskError(
            f"{definition_of(task.loss)}: the loss calls a collective over {unbound[1]!r}, but "
            f"the task's axis_name is {task.axis_name!r}. Use one name for both."
        )
    return run(unbound[1])


def as_only_device(axis_name: str | None, function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` with the loss's own collectives, if any, spanning this one microbatch."""
    if axis_name is None:
        return function(*arguments)
    mapped = jax.vmap(function, in_axes=None, axis_name=axis_name, axis_size=1)
    return cast(T, jax.tree.map(lambda x: x[0], mapped(*arguments)))


def _watch_gradients(params: Leaves, reached: set[str]) -> Leaves:
    """Returns `params`. The backward pass adds those with a nonzero gradient to `reached`."""

    @jax.custom_vjp
    def identity(params: Leaves) -> Leaves:
        return params

    def forward(params: dict[str, Any]) -> tuple[Leaves, None]:
        return {name: primal.value for name, primal in params.items()}, None

    def backward(_: None, grads: dict[str, Any]) -> tuple[dict[str, Any]]:
        reached.update(name for name, grad in grads.items() if not isinstance(grad, SymbolicZero))
        return (grads,)

    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(params)
