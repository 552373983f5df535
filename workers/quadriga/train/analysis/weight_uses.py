"""Follows each weight through a traced loss, and notes the operations that it ends in.

A weight is followed through casts, reshapes, slices, loops, calls and arithmetic that keeps its
shape, such as weight normalization. On the way, every axis of a value remembers which of the
weight's own axes it stands for.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from quadriga.train.core import jaxpr
from quadriga.train.core.primitives import IDENTITIES, RAGGED_DOT, primitive_set

Axes = tuple[int, ...]


class MatrixAxes(NamedTuple):
    """A weight's axes as a linear map. Any other axes count the matrices of a stack."""

    inputs: Axes
    outputs: Axes

    def stack_axes(self, shape: Sequence[int]) -> Axes:
        own = (*self.inputs, *self.outputs)
        return tuple(axis for axis, size in enumerate(shape) if size > 1 and axis not in own)


class UseKind(enum.Enum):
    """What an operation does with a weight."""

    PRODUCT = enum.auto()
    """It is the matrix of a product or convolution with activations."""
    PICKED_PRODUCT = enum.auto()
    """The same after a lookup, as one of several experts."""
    WEIGHT_PRODUCT = enum.auto()
    """It is a matrix in a product with other weights or with constants."""
    SCALED_PRODUCT = enum.auto()
    """It is multiplied by activations and then summed, as in a modulated convolution."""
    LOOKUP = enum.auto()
    ADDED = enum.auto()
    MULTIPLIED = enum.auto()
    OPAQUE = enum.auto()
    """It meets activations in an operation that is not known here, such as a Pallas kernel."""


class WeightUse(NamedTuple):
    kind: UseKind
    matrix: MatrixAxes | None = None


class _Origin(enum.IntEnum):
    """What a value depends on. A result has the highest origin among its operands."""

    FIXED = 0
    RANDOM = 1
    ACTIVATION = 2


class _WeightView(NamedTuple):
    """How a value that is derived from a weight lays out that weight's axes."""

    axes: tuple[Axes, ...]
    """For each axis of the value, the weight's axes in it. Axes of size 1 are not followed."""
    is_picked: bool = False
    """Whether a lookup chose this part of the weight."""
    factor: MatrixAxes | None = None
    """What the weight was in a product with another weight, if the value is that product."""
    spread: Axes = ()
    """If the value is the weight times activations: the weight's axes that those did not have."""

    def along(self, axes: Sequence[int]) -> Axes:
        return tuple(sorted({own for axis in axes for own in self.axes[axis]}))


class _Value(NamedTuple):
    origin: _Origin
    views: Mapping[str, _WeightView]


class _Factor(NamedTuple):
    """The axes of one side of a product."""

    summed: Sequence[int]
    free: Sequence[int]


_CONSTANT = _Value(_Origin.FIXED, {})
_ADDITIONS = primitive_set("add add_jaxvals sub concatenate select_n dynamic_update_slice")
_ELEMENTWISE = primitive_set(
    "mul div neg abs sign max min clamp round floor ceil exp exp2 expm1 log log1p logistic tanh "
    "sin cos erf erfc pow integer_pow square sqrt rsqrt real imag complex conj reduce_precision"
)
_ALONG_AXES = primitive_set("name sharding_constraint reshard rev pad slice split tile cumsum fft")
_KEEP_AXES = IDENTITIES | _ADDITIONS | _ELEMENTWISE | _ALONG_AXES
_ONE_RESULT_EACH = primitive_set("optimization_barrier device_put")


def find_uses(
    program: Any, weights: Sequence[str], other_leaves: int
) -> dict[str, list[WeightUse]]:
    """The uses of each weight with two or more axes, in the order of the forward pass.

    `program` takes the weights, the other leaves, a batch, a key and a step. It returns the
    weights' gradients and then what the forward pass made.
    """
    shapes = {name: aval.shape for name, aval in zip(weights, program.in_avals, strict=False)}
    fields = len(program.in_avals) - len(weights) - other_leaves - 2
    inputs = [
        *(_whole_weight(name, shape) for name, shape in shapes.items()),
        *[_CONSTANT] * other_leaves,
        *[_Value(_Origin.ACTIVATION, {})] * fields,
        *[_Value(_Origin.RANDOM, {})] * 2,
    ]
    tracker = _WeightTracker(shapes)
    tracker.run(_forward_pass(program.jaxpr, len(weights)), inputs, in_vmap=False)
    return tracker.uses


def _whole_weight(name: str, shape: Axes) -> _Value:
    view = _WeightView(tuple((axis,) if size > 1 else () for axis, size in enumerate(shape)))
    return _Value(_Origin.FIXED, {name: view} if len(shape) >= 2 else {})


def _forward_pass(body: Any, gradients: int) -> Any:
    """Leaves out the backward pass, which multiplies by each matrix's transpose."""
    results, equations = body.outvars[gradients:], []
    needed = {var for var in results if isinstance(var, core.Var)}
    for equation in reversed(body.eqns):
        if needed.intersection(equation.outvars):
            equations.append(equation)
            needed.update(jaxpr.input_vars(equation))
    return body.replace(eqns=equations[::-1], outvars=results)


class _WeightTracker:
    """Interprets a jaxpr on `_Value`s, and collects each weight's uses."""

    def __init__(self, shapes: Mapping[str, Axes]) -> None:
        self._shapes = shapes
        self.uses: dict[str, list[WeightUse]] = {name: [] for name in shapes}

    def run(self, program: Any, inputs: Sequence[_Value], in_vmap: bool) -> list[_Value]:
        def apply(equation: Any, operands: list[_Value]) -> list[_Value]:
            is_mapped = any(scope.name == "vmap" for scope in equation.source_info.name_stack.stack)
            return self._apply(equation, operands, in_vmap or is_mapped)

        return jaxpr.interpret(program, inputs, apply, lambda *_: _CONSTANT)

    def _note(self, weight: str, kind: UseKind, matrix: MatrixAxes | None = None) -> None:
        self.uses[weight].append(WeightUse(kind, matrix))

    def _apply(self, equation: Any, inputs: list[_Value], in_vmap: bool) -> list[_Value]:
        primitive, params = equation.primitive, equation.params
        if primitive is lax.scan_p:
            return self._scan(equation, inputs, in_vmap)
        if primitive is lax.while_p:
            operands = inputs[params["cond_nconsts"] :]
            carry = slice(len(operands) - len(equation.outvars), len(operands))
            return self._loop(params["body_jaxpr"], operands, carry, in_vmap)
        if primitive is lax.cond_p:
            branches = [self.run(branch, inputs[1:], in_vmap) for branch in params["branches"]]
            return [_merged(results) for results in zip(*branches, strict=True)]
        if (body := _call_body(equation)) is not None:
            return self.run(body, inputs, in_vmap)
        if primitive in _ONE_RESULT_EACH:
            return inputs
        if factors := _factors(equation):
            return [self._product(equation, inputs, factors, in_vmap)]
        views = dict(self._passed_on(equation, inputs))
        return [_Value(_origin_of(inputs), views)] * len(equation.outvars)

    def _passed_on(self, equation: Any, inputs: list[_Value]) -> Iterator[tuple[str, _WeightView]]:
        """The views that an operation's results inherit."""
        primitive = equation.primitive
        for index, value in enumerate(inputs):
            others = _origin_of(inputs[:index] + inputs[index + 1 :]) if value.views else None
            meets_activations = others is _Origin.ACTIVATION
            for weight, view in value.views.items():
                if view.spread:
                    yield from self._after_scaling(equation, weight, view)
                elif primitive in (lax.gather_p, lax.dynamic_slice_p):
                    if index == 0:
                        yield weight, self._index(equation, weight, view, meets_activations)
                elif primitive in _KEEP_AXES:
                    if not view.factor and (meets_activations or _is_repeated(equation, view)):
                        kind = UseKind.ADDED if primitive in _ADDITIONS else UseKind.MULTIPLIED
                        self._note(weight, kind)
                    if len(view.axes) != equation.outvars[0].aval.ndim:
                        continue
                    if not meets_activations:
                        yield weight, view._replace(axes=_without_unit_axes(view.axes, equation))
                    elif primitive is lax.mul_p and not (view.factor or view.is_picked):
                        shape = equation.invars[1 - index].aval.shape
                        if spread := view.along([a for a, size in enumerate(shape) if size == 1]):
                            yield weight, view._replace(spread=spread)
                elif (axes := _rearranged(equation, view.axes, self._shapes[weight])) is not None:
                    yield weight, view._replace(axes=axes)
                elif meets_activations:
                    self._note(weight, UseKind.OPAQUE)

    def _after_scaling(
        self, equation: Any, weight: str, view: _WeightView
    ) -> Iterator[tuple[str, _WeightView]]:
        """Follows a weight times activations for as long as it may still become a product."""
        primitive = equation.primitive
        if primitive in (lax.mul_p, lax.div_p, lax.convert_element_type_p):
            if len(view.axes) == equation.outvars[0].aval.ndim:
                yield weight, view
        elif primitive is lax.reduce_sum_p:
            summed = equation.params["axes"]
            free = [axis for axis in range(len(view.axes)) if axis not in summed]
            self._note_scaled(weight, view, _Factor(summed, free), equation.invars[0].aval.shape)
        elif (axes := _rearranged(equation, view.axes, self._shapes[weight])) is not None:
            yield weight, view._replace(axes=axes)

    def _note_scaled(self, weight: str, view: _WeightView, factor: _Factor, shape: Axes) -> None:
        matrix = _as_matrix(view, factor, shape, (), in_vmap=False)
        if matrix and set(matrix.outputs) <= set(view.spread) - set(matrix.inputs):
            self._note(weight, UseKind.SCALED_PRODUCT, matrix)

    def _index(self, equation: Any, weight: str, view: _WeightView, is_lookup: bool) -> _WeightView:
        axes = view.axes
        if equation.primitive is lax.gather_p:
            numbers = equation.params["dimension_numbers"]
            dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            kept = [own for axis, own in enumerate(axes) if axis not in dropped]
            places = dict(zip(numbers.offset_dims, kept, strict=True))
            axes = tuple(places.get(axis, ()) for axis in range(equation.outvars[0].aval.ndim))
            is_lookup |= math.prod(equation.invars[1].aval.shape[:-1]) > 1
        axes = _without_unit_axes(axes, equation)
        is_lookup &= set(itertools.chain(*axes)) != set(itertools.chain(*view.axes))
        if is_lookup and view.factor is None:
            self._note(weight, UseKind.LOOKUP)
        return view._replace(axes=axes, is_picked=view.is_picked or is_lookup)

    def _product(
        self, equation: Any, inputs: list[_Value], factors: Sequence[_Factor], in_vmap: bool
    ) -> _Value:
        origin, views = _origin_of(inputs), {}
        for side, factor in enumerate(factors):
            shape = equation.invars[side].aval.shape
            meets_activations = inputs[1 - side].origin is not _Origin.FIXED
            for weight, view in inputs[side].views.items():
                if view.spread:
                    if meets_activations:
                        self._note_scaled(weight, view, factor, shape)
                    continue
                own_shape = self._shapes[weight] if meets_activations else ()
                matrix = _as_matrix(view, factor, shape, own_shape, in_vmap)
                if meets_activations:
                    self.uses[weight].append(_use_on_activations(view, factor, matrix))
                    origin = _Origin.ACTIVATION if matrix else origin
                elif matrix and not view.factor and not view.is_picked:
                    self._note(weight, UseKind.WEIGHT_PRODUCT, matrix)
                    if equation.primitive is lax.dot_general_p and inputs[1 - side].views:
                        axes = _in_product(equation, side, view)
                        views[weight] = _WeightView(axes, factor=matrix)
        return _Value(origin, views)

    def _scan(self, equation: Any, inputs: list[_Value], in_vmap: bool) -> list[_Value]:
        body, place = equation.params["jaxpr"], jaxpr.scan_carry(equation)
        carried, end = place.stop - place.start, place.stop
        rows = [_with_axes(stack, lambda _, axes: axes[1:]) for stack in inputs[end:]]
        results = self._loop(body, inputs[:end] + rows, place, in_vmap)
        # What is computed from a stack, layer by layer, is a stack along the same axis.
        layers = {name: v.axes[0] for stack in inputs[end:] for name, v in stack.views.items()}
        stacks = [
            _with_axes(row, lambda name, axes: (layers.get(name, ()), *axes))
            for row in results[carried:]
        ]
        return results[:carried] + stacks

    def _loop(self, body: Any, inputs: list[_Value], carry: slice, in_vmap: bool) -> list[_Value]:
        """Runs the body again for as long as activations spread through its carry."""
        while True:
            results = self.run(body, inputs, in_vmap)
            pairs = list(zip(inputs[carry], results, strict=False))
            if all(new.origin <= old.origin for old, new in pairs):
                return results
            inputs = [*inputs[: carry.start], *map(_merged, pairs), *inputs[carry.stop :]]


def _origin_of(values: Sequence[_Value]) -> _Origin:
    return max((value.origin for value in values), default=_Origin.FIXED)


def _merged(values: Sequence[_Value]) -> _Value:
    views = {name: view for value in reversed(values) for name, view in value.views.items()}
    return _Value(_origin_of(values), views)


def _with_axes(value: _Value, change: Callable[[str, Any], tuple[Axes, ...]]) -> _Value:
    views = {name: v._replace(axes=change(name, v.axes)) for name, v in value.views.items()}
    return _Value(value.origin, views)


def _call_body(equation: Any) -> Any:
    """The body of `jit`, `checkpoint`, a function with a custom gradient, and the like."""
    for program in jaxpr.inner_jaxprs(equation):
        body = jaxpr.open_jaxpr(program)
        pairs = (body.invars, equation.invars), (body.outvars, equation.outvars)
        if all(jaxpr.ranks(inner) == jaxpr.ranks(outer) for inner, outer in pairs):
            return body
    return None


def _is_repeated(equation: Any, view: _WeightView) -> bool:
    """Whether arithmetic spreads the weight over a larger operand, as it does a bias."""
    shape = equation.outvars[0].aval.shape
    is_arithmetic = equation.primitive in (lax.add_p, lax.sub_p, lax.mul_p, lax.div_p)
    lacks_axis = any(size > 1 and not own for size, own in zip(shape, view.axes, strict=False))
    return is_arithmetic and lacks_axis


def _without_unit_axes(axes: Sequence[Axes], equation: Any) -> tuple[Axes, ...]:
    """An axis that is cut down to one entry no longer stands for the weight's."""
    shape = equation.outvars[0].aval.shape
    return tuple(own if size > 1 else () for own, size in zip(axes, shape, strict=True))


def _rearranged(equation: Any, axes: tuple[Axes, ...], own_shape: Axes) -> tuple[Axes, ...] | None:
    """The axes after an operation that only rearranges them. None for any other."""
    params = equation.params
    match equation.primitive:
        case lax.transpose_p:
            return tuple(axes[axis] for axis in params["permutation"])
        case lax.squeeze_p:
            return tuple(own for axis, own in enumerate(axes) if axis not in params["dimensions"])
        case lax.unstack_p:
            return (*axes[: params["axis"]], *axes[params["axis"] + 1 :])
        case lax.stack_p:
            return (*axes[: params["axis"]], (), *axes[params["axis"] :])
        case lax.broadcast_in_dim_p:
            places = dict(zip(params["broadcast_dimensions"], axes, strict=True))
            return tuple(places.get(axis, ()) for axis in range(equation.outvars[0].aval.ndim))
        case lax.reshape_p:
            old = equation.invars[0].aval.shape
            order = params["dimensions"] or range(len(old))
            sized = [(old[axis], axes[axis]) for axis in order]
            return _reshaped(sized, equation.outvars[0].aval.shape, own_shape)
    return None


def _reshaped(old: Sequence[tuple[int, Axes]], new: Axes, own_shape: Axes) -> tuple[Axes, ...]:
    """A new axis stands for each old one that it shares a range of strides with."""
    parts: list[tuple[int, Axes]] = []
    for size, own in old:  # Axes that an earlier reshape joined can come apart again.
        is_joined = own and size == math.prod(own_shape[axis] for axis in own)
        parts += [(own_shape[axis], (axis,)) for axis in own] if is_joined else [(size, own)]

    def ranges(sizes: Sequence[int]) -> list[tuple[int, int]]:
        return [(math.prod(sizes[:i]), math.prod(sizes[: i + 1])) for i in range(len(sizes))]

    spans = list(zip(ranges([size for size, _ in parts]), (own for _, own in parts), strict=True))
    return tuple(
        tuple(axis for (a, b), own in spans if max(a, low) < min(b, high) for axis in own)
        for low, high in ranges(new)
    )


def _factors(equation: Any) -> list[_Factor]:
    """The two sides of a product or a convolution. Empty for any other operation."""
    primitive, params = equation.primitive, equation.params
    if primitive is lax.conv_general_dilated_p:
        outputs, *summed = params["dimension_numbers"].rhs_spec
        return [_Factor((), ()), _Factor(summed, (outputs,))]
    groups: Sequence[int] = ()
    if primitive is lax.dot_general_p:
        numbers = params["dimension_numbers"]
    elif primitive is RAGGED_DOT:
        ragged = params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        return []
    sides = zip(*numbers, ((), groups), jaxpr.ranks(equation.invars[:2]), strict=True)
    return [
        _Factor(summed, [axis for axis in range(rank) if axis not in (*summed, *batch, *grouped)])
        for summed, batch, grouped, rank in sides
    ]


def _in_product(equation: Any, side: int, view: _WeightView) -> tuple[Axes, ...]:
    """A product's axes are the shared ones, then the left side's, then the right side's."""
    batch = equation.params["dimension_numbers"][1][side]
    free = [
        view.axes[axis] if index == side else ()
        for index, factor in enumerate(_factors(equation))
        for axis in factor.free
    ]
    return (*(view.axes[axis] for axis in batch), *free)


def _as_matrix(
    view: _WeightView, factor: _Factor, shape: Axes, own_shape: Axes, in_vmap: bool
) -> MatrixAxes | None:
    """The weight's input and output axes. None if the product does not take it as a matrix."""
    if not factor.summed or any(shape[a] > 1 and not view.axes[a] for a in factor.summed):
        return None
    inputs, outputs = view.along(factor.summed), view.along(factor.free)
    # A layer with one input or one output has an axis of size 1 for it.
    single = [axis for axis, size in enumerate(own_shape) if size == 1 and not view.is_picked]
    if not inputs and single:
        inputs = (single.pop(0),)
    if single and any(size == 1 for size in [shape[axis] for axis in factor.free] or [1]):
        outputs = (*outputs, single.pop())
    # vmap joins the layers of an ensemble into one product, as if they were further outputs.
    if in_vmap and inputs and len(outputs) > 1 and outputs[:1] == view.along(range(len(shape)))[:1]:
        outputs = tuple(axis for axis in outputs if axis > inputs[0]) or outputs[1:]
    return MatrixAxes(inputs, outputs) if inputs and outputs else None


def _use_on_activations(view: _WeightView, factor: _Factor, matrix: MatrixAxes | None) -> WeightUse:
    if view.factor:  # In x @ (a @ b), it is the free axes of `a` that take the inputs.
        inputs, outputs = view.factor
        is_first = view.along(factor.summed) == outputs
        return WeightUse(UseKind.PRODUCT, MatrixAxes(outputs, inputs) if is_first else view.factor)
    if matrix is None:
        return WeightUse(UseKind.MULTIPLIED)
    if set(matrix.inputs) & set(matrix.outputs):
        return WeightUse(UseKind.OPAQUE)
    return WeightUse(UseKind.PICKED_PRODUCT if view.is_picked else UseKind.PRODUCT, matrix)
