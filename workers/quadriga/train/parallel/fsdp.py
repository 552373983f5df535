"""Runs a loss that was written for whole weights on shards of them.

The loss is traced and replayed, and each weight is gathered just where it is used: inside the
layer, the rematerialised block or the step of the scan. The backward pass gathers it again, and
returns its gradient as a shard, summed over the devices.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from quadriga.train.core.jaxpr import at_source_of, bind, contains
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.sharding_rules import Partition, resized

T = TypeVar("T")

MOST_GATHERS = 2
"""A weight with more uses, as in an unrolled RNN, is gathered once and kept."""

_VIEWS = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "copy", "stop_gradient"}
_REPEATED_IN_BACKWARD = {*_VIEWS, "all_gather", "slice", "convert_element_type"}
_KEEP_THEIR_INPUTS = {"dot_general", "conv_general_dilated", "custom_vjp_call", "custom_jvp_call"}


@dataclass(frozen=True)
class _Shard:
    """A value that is yet to be gathered."""

    local: jax.Array
    axis: int
    size: int
    """Of the whole along `axis`, without padding."""
    dtype: Any
    """What it travels as."""
    views: tuple[Any, ...] = ()
    """Equations to apply once it is whole."""


@dataclass(frozen=True)
class WeightGatherer:
    partitions: Mapping[str, Partition]
    axis_name: str
    counts: Any = True
    """Whether this device's gradient enters the sum. A spare slot's does not."""
    frees: bool = True
    """Whether weights must be dropped until the backward pass. A remat does that by itself."""

    def __call__(self, function: Callable[[Leaves], T], shards: Leaves) -> T:
        """`function` of the whole leaves."""
        if all(split.fsdp_axis is None for split in self.partitions.values()):
            return function(shards)
        whole = {
            n: jax.ShapeDtypeStruct(self.partitions[n].shape, x.dtype) for n, x in shards.items()
        }
        program, shapes = jax.make_jaxpr(function, return_shape=True)(whole)
        inputs = [_as_input(shards[name], self.partitions[name]) for name in sorted(shards)]
        result: T = jax.tree.unflatten(jax.tree.structure(shapes), self._results(program, inputs))
        return result

    def _results(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        return [self._whole(value) for value in self._replay(program, inputs)]

    def _replay(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        body = getattr(program, "jaxpr", program)
        given = [*getattr(program, "consts", ()), *inputs]
        values = dict(zip([*body.constvars, *body.invars], given, strict=True))
        uses = Counter(v for e in body.eqns for v in e.invars if isinstance(v, core.Var))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else values[var]

        for equation in body.eqns:
            if (part := _local_part(equation, [read(var) for var in equation.invars])) is not None:
                values[equation.outvars[0]] = part
                continue
            for var in equation.invars:
                if isinstance(var, core.Var) and uses[var] > MOST_GATHERS:
                    values[var] = self._whole(values[var])
            with at_source_of(equation):
                results = self._apply(equation, [read(var) for var in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in body.outvars]

    def _apply(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if not any(isinstance(value, _Shard) for value in inputs):
            return bind(equation, inputs)
        if name == "convert_element_type" and _is_cast_of_floats(inputs[0], params["new_dtype"]):
            return [replace(inputs[0], dtype=params["new_dtype"])]
        if name in _VIEWS and len(inputs) == 1:
            return [replace(inputs[0], views=(*inputs[0].views, equation))]
        if name == "jit":
            return self._replay(params["jaxpr"], inputs)
        if name == "remat2":
            return self._remat(params, inputs)
        if name == "scan":
            return self._scan(equation, inputs)

        def on_whole() -> Sequence[Any]:
            return bind(equation, [self._whole(value) for value in inputs])

        # Recomputing a part of a loop would keep the rest of each of its passes instead.
        is_simple = not equation.effects and not contains(equation, "scan", "while")
        if self.frees and name in _KEEP_THEIR_INPUTS and is_simple:
            return list(jax.checkpoint(on_whole, policy=_is_kept)())
        return on_whole()

    def _remat(self, params: Mapping[str, Any], inputs: list[Any]) -> Sequence[Any]:
        inner = replace(self, frees=False)
        results: Sequence[Any] = jax.checkpoint(
            lambda: inner._results(params["jaxpr"], inputs),
            policy=params["policy"],
            prevent_cse=bool(params["prevent_cse"]),
        )()
        return results

    def _scan(self, equation: Any, inputs: list[Any]) -> Sequence[Any]:
        """A stack of layers stays in shards, and each step gathers its own layer."""
        body = equation.params["jaxpr"]
        stacked = _count_stacked(equation.invars, body.in_avals)
        carried = len(equation.outvars) - _count_stacked(equation.outvars, body.out_avals)
        unstacked = [self._whole(value) for value in inputs[: len(inputs) - stacked]]
        constants, first = (
            unstacked[: len(unstacked) - carried],
            unstacked[len(unstacked) - carried :],
        )
        stacks = [s if _keeps_layers_whole(s) else self._whole(s) for s in inputs[len(unstacked) :]]

        def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            layer = [
                replace(stack, local=row, axis=stack.axis - 1) if isinstance(stack, _Shard) else row
                for stack, row in zip(stacks, rows, strict=True)
            ]
            results = self._results(body, [*constants, *carry, *layer])
            return results[:carried], results[carried:]

        last, outputs = jax.lax.scan(
            step,
            first,
            [stack.local if isinstance(stack, _Shard) else stack for stack in stacks],
            **{key: equation.params[key] for key in ("length", "reverse", "unroll")},
        )
        return [*last, *outputs]

    def _whole(self, value: Any) -> Any:
        if not isinstance(value, _Shard):
            return value
        route = _Route(self.axis_name, value.axis, value.size, value.dtype, value.local.dtype)
        whole = _gather(route, value.local, self.counts)
        for view in value.views:
            (whole,) = bind(view, [whole])
        return whole


@dataclass(frozen=True)
class _Route:
    axis_name: str
    axis: int
    size: int
    travels_as: Any
    stored_as: Any


def _all_gather(route: _Route, local: jax.Array, _counts: Any) -> jax.Array:
    sent = local.astype(route.travels_as)
    padded = jax.lax.all_gather(sent, route.axis_name, axis=route.axis, tiled=True)
    return resized(padded, _with_size(padded.shape, route.axis, route.size))


def _reduce_scatter(route: _Route, counts: Any, grad: jax.Array) -> tuple[jax.Array, None]:
    """In float32, whatever type the weight was used in."""
    wide = jnp.where(counts, grad.astype(jnp.promote_types(grad.dtype, jnp.float32)), 0)
    axis, devices = route.axis, jax.lax.axis_size(route.axis_name)
    padded = resized(wide, _with_size(wide.shape, axis, route.size + -route.size % devices))
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        # Gloo's own reduce-scatter corrupts large arrays, and waits only 30 s for a slow host.
        parts = padded.reshape(*wide.shape[:axis], devices, -1, *wide.shape[axis + 1 :])
        own = jax.lax.all_to_all(parts, route.axis_name, axis, axis).sum(axis)
    else:
        own = jax.lax.psum_scatter(padded, route.axis_name, scatter_dimension=axis, tiled=True)
    return own.astype(route.stored_as), None


_gather = jax.custom_vjp(_all_gather, nondiff_argnums=(0,))
_gather.defvjp(lambda route, x, counts: (_all_gather(route, x, counts), counts), _reduce_scatter)


def _as_input(local: jax.Array, split: Partition) -> Any:
    axis = split.fsdp_axis
    return local if axis is None else _Shard(local, axis, split.shape[axis], local.dtype)


def _local_part(equation: Any, inputs: list[Any]) -> _Shard | None:
    """`stack[i]`, taken from the shard, so that only that layer is gathered."""
    shard = inputs[0] if inputs else None
    if not isinstance(shard, _Shard) or shard.views:
        return None
    name, params, axis = equation.primitive.name, equation.params, shard.axis
    if name == "squeeze" and axis not in params["dimensions"]:
        moved = axis - sum(dimension < axis for dimension in params["dimensions"])
        return replace(shard, local=bind(equation, [shard.local])[0], axis=moved)
    if name == "slice" and equation.outvars[0].aval.shape[axis] == shard.size:
        limits = _with_size(params["limit_indices"], axis, shard.local.shape[axis])
        part = jax.lax.slice(shard.local, params["start_indices"], limits, params["strides"])
        return replace(shard, local=part)
    return None


def _is_kept(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in _REPEATED_IN_BACKWARD


def _is_cast_of_floats(shard: _Shard, dtype: Any) -> bool:
    """Whether it can be done before the gather, which then moves fewer bytes."""
    is_float = functools.partial(jnp.issubdtype, arg2=jnp.floating)
    is_first = shard.dtype == shard.local.dtype
    return bool(is_first and is_float(shard.dtype) and is_float(dtype))


def _keeps_layers_whole(stack: Any) -> bool:
    return isinstance(stack, _Shard) and stack.axis > 0 and not stack.views


def _count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's values have an axis more outside its body than inside."""
    return sum(var.aval.ndim > aval.ndim for var, aval in zip(outer, inner, strict=True))


def _with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
