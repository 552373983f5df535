"""Follows each weight through a traced loss, and notes the operations that it ends in.

A weight is followed through casts, reshapes, slices, loops, calls and arithmetic that keeps its
shape, such as weight normalization. On the way, every axis of a value remembers which of the
weight's own axes it stands for.
"""

import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from quadriga.train.core.jaxpr import inner_jaxprs, scan_carry

Axes = tuple[int, ...]


class MatrixAxes(NamedTuple):
    """A weight's axes as a linear map. Any other axes count the matrices of a stack."""

    inputs: Axes
    outputs: Axes

    def stack_axes(self, shape: Sequence[int]) -> Axes:
        own = (*self.inputs, *self.outputs)
        return tuple(axis for axis, size in enumerate(shape) if size > 1 and axis not in own)


class UseKind(enum.Enum):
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
    FIXED = 0
    RANDOM = 1
    ACTIVATION = 2


class _WeightView(NamedTuple):
    """How a value shows a weight."""

    axes: tuple[Axes, ...]
    """For each axis of the value, the weight's axes in it. Axes of size 1 are not followed."""
    is_picked: bool = False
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
_ADDITIONS = {"add", "add_any", "sub", "concatenate", "select_n", "dynamic_update_slice"}
_KEEP_AXES = _ADDITIONS | {
    *("mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "round", "floor", "ceil"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "erfc"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "real", "imag", "complex", "conj"),
    *("convert_element_type", "reduce_precision", "copy", "stop_gradient", "name", "pvary"),
    *("sharding_constraint", "reshard", "rev", "pad", "slice", "split", "tile", "cumsum", "fft"),
}
_ONE_RESULT_EACH = {"optimization_barrier", "device_put"}


def find_uses(
    program: Any, weights: Sequence[str], other_leaves: int
) -> dict[str, list[WeightUse]]:
    """The uses of each weight with two or more axes, in the order of the forward pass.

    `program` takes the weights, the other leaves, a batch, a key and a step. It returns the
    weights' gradients and then what the forward pass made.
    """
    shapes = {
        name: var.aval.shape for name, var in zip(weights, program.jaxpr.invars, strict=False)
    }
    fields = len(program.jaxpr.invars) - len(weights) - other_leaves - 2
    inputs = [
        *(_whole_weight(name, shape) for name, shape in shapes.items()),
        *[_CONSTANT] * other_leaves,
        *[_Value(_Origin.ACTIVATION, {})] * fields,
        *[_Value(_Origin.RANDOM, {})] * 2,
    ]
    tracker = _WeightTracker(shapes)
    tracker.run(_forward_pass(program.jaxpr, len(weights)), inputs, in_vmap=False)
    return {name: tracker.uses[name] for name in weights}


def _whole_weight(name: str, shape: Axes) -> _Value:
    view = _WeightView(tuple((axis,) if size > 1 else () for axis, size in enumerate(shape)))
    return _Value(_Origin.FIXED, {name: view} if len(shape) >= 2 else {})


def _forward_pass(jaxpr: Any, gradients: int) -> Any:
    """Leaves out the backward pass, which multiplies by each matrix's transpose."""
    results, equations = jaxpr.outvars[gradients:], []
    needed = {var for var in results if isinstance(var, core.Var)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            equations.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, core.Var))
    return jaxpr.replace(eqns=equations[::-1], outvars=results)


class _WeightTracker:
    def __init__(self, shapes: Mapping[str, Axes]) -> None:
        self._shapes = shapes
        self.uses: dict[str, list[WeightUse]] = defaultdict(list)

    def run(self, program: Any, inputs: Sequence[_Value], in_vmap: bool) -> list[_Value]:
        body = getattr(program, "jaxpr", program)
        values = dict(zip(body.invars, inputs, strict=True))

        def read(var: Any) -> _Value:
            return values.get(var, _CONSTANT) if isinstance(var, core.Var) else _CONSTANT

        for equation in body.eqns:
            scopes = equation.source_info.name_stack.stack
            is_mapped = in_vmap or any(scope.name == "vmap" for scope in scopes)
            results = self._apply(equation, [read(var) for var in equation.invars], is_mapped)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(var) for var in body.outvars]

    def _apply(self, equation: Any, inputs: list[_Value], in_vmap: bool) -> list[_Value]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, inputs, in_vmap)
        if name == "while":
            first, end = params["cond_nconsts"], len(inputs) - len(equation.outvars)
            return self._loop(params["body_jaxpr"], inputs[first:end], inputs[end:], [], in_vmap)
        if name == "cond":
            branches = [self.run(branch, inputs[1:], in_vmap) for branch in params["branches"]]
            return [_either(results) for results in zip(*branches, strict=True)]
        if (body := _called(equation)) is not None:
            return self.run(body, inputs, in_vmap)
        if name in _ONE_RESULT_EACH:
            return inputs
        if factors := _factors(equation):
            return [self._product(equation, inputs, factors, in_vmap)]
        views = dict(self._passed_on(equation, inputs))
        return [_Value(_origin_of(inputs), views)] * len(equation.outvars)

    def _passed_on(self, equation: Any, inputs: list[_Value]) -> Iterator[tuple[str, _WeightView]]:
        """The views that an operation's results inherit."""
        name = equation.primitive.name
        for index, value in enumerate(inputs):
            others = _origin_of(inputs[:index] + inputs[index + 1 :]) if value.views else None
            meets_activations = others is _Origin.ACTIVATION
            for weight, view in value.views.items():
                if view.spread:
                    yield from self._after_scaling(equation, weight, view)
                elif name in ("gather", "dynamic_slice"):
                    if index == 0:
                        yield weight, self._indexed(equation, weight, view, meets_activations)
                elif name in _KEEP_AXES:
                    if not view.factor and (meets_activations or _is_repeated(equation, view)):
                        kind = UseKind.ADDED if name in _ADDITIONS else UseKind.MULTIPLIED
                        self.uses[weight].append(WeightUse(kind))
                    if len(view.axes) != equation.outvars[0].aval.ndim:
                        continue
                    if not meets_activations:
                        yield weight, view._replace(axes=_unless_single(view.axes, equation))
                    elif name == "mul" and not (view.factor or view.is_picked):
                        shape = equation.invars[1 - index].aval.shape
                        if spread := view.along([a for a, size in enumerate(shape) if size == 1]):
                            yield weight, view._replace(spread=spread)
                elif (axes := _moved(equation, view.axes, self._shapes[weight])) is not None:
                    yield weight, view._replace(axes=axes)
                elif meets_activations:
                    self.uses[weight].append(WeightUse(UseKind.OPAQUE))

    def _after_scaling(
        self, equation: Any, weight: str, view: _WeightView
    ) -> Iterator[tuple[str, _WeightView]]:
        """Follows a weight times activations for as long as it may still become a product."""
        name = equation.primitive.name
        if name in ("mul", "div", "convert_element_type"):
            if len(view.axes) == equation.outvars[0].aval.ndim:
                yield weight, view
        elif name == "reduce_sum":
            summed = equation.params["axes"]
            free = [axis for axis in range(len(view.axes)) if axis not in summed]
            self._note_scaled(weight, view, _Factor(summed, free), equation.invars[0].aval.shape)
        elif (axes := _moved(equation, view.axes, self._shapes[weight])) is not None:
            yield weight, view._replace(axes=axes)

    def _note_scaled(self, weight: str, view: _WeightView, factor: _Factor, shape: Axes) -> None:
        matrix = _as_matrix(view, factor, shape, (), in_vmap=False)
        if matrix and set(matrix.outputs) <= set(view.spread) - set(matrix.inputs):
            self.uses[weight].append(WeightUse(UseKind.SCALED_PRODUCT, matrix))

    def _indexed(
        self, equation: Any, weight: str, view: _WeightView, by_activations: bool
    ) -> _WeightView:
        axes, is_lookup = view.axes, by_activations
        if equation.primitive.name == "gather":
            numbers = equation.params["dimension_numbers"]
            dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            kept = [own for axis, own in enumerate(axes) if axis not in dropped]
            places = dict(zip(numbers.offset_dims, kept, strict=True))
            axes = tuple(places.get(axis, ()) for axis in range(equation.outvars[0].aval.ndim))
            is_lookup |= math.prod(equation.invars[1].aval.shape[:-1]) > 1
        axes = _unless_single(axes, equation)
        is_lookup &= set(itertools.chain(*axes)) != set(itertools.chain(*view.axes))
        if is_lookup and view.factor is None:
            self.uses[weight].append(WeightUse(UseKind.LOOKUP))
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
                    self.uses[weight].append(WeightUse(UseKind.WEIGHT_PRODUCT, matrix))
                    if equation.primitive.name == "dot_general" and inputs[1 - side].views:
                        views[weight] = _WeightView(
                            _in_product(equation, side, view), factor=matrix
                        )
        return _Value(origin, views)

    def _scan(self, equation: Any, inputs: list[_Value], in_vmap: bool) -> list[_Value]:
        body, place = equation.params["jaxpr"], scan_carry(equation)
        carried, end = place.stop - place.start, place.stop
        rows = [_with_axes(stack, lambda axes: axes[1:]) for stack in inputs[end:]]
        results = self._loop(body, inputs[: place.start], inputs[place], rows, in_vmap)
        stacks = [_with_axes(row, lambda axes: ((), *axes)) for row in results[carried:]]
        # What is computed from a stack, layer by layer, is a stack along the same axis.
        layers = {
            name: view.axes[0] for stack in inputs[end:] for name, view in stack.views.items()
        }
        return results[:carried] + [_with_first_axes(stack, layers) for stack in stacks]

    def _loop(
        self,
        body: Any,
        constants: list[_Value],
        carry: list[_Value],
        rows: list[_Value],
        in_vmap: bool,
    ) -> list[_Value]:
        """Runs the body again for as long as activations spread through its carry."""
        while True:
            results = self.run(body, [*constants, *carry, *rows], in_vmap)
            if all(new.origin <= old.origin for old, new in zip(carry, results, strict=False)):
                return results
            carry = [_either(pair) for pair in zip(carry, results, strict=False)]


def _origin_of(values: Sequence[_Value]) -> _Origin:
    return max((value.origin for value in values), default=_Origin.FIXED)


def _either(values: Sequence[_Value]) -> _Value:
    views = {name: view for value in reversed(values) for name, view in value.views.items()}
    return _Value(_origin_of(values), views)


def _with_axes(value: _Value, change: Any) -> _Value:
    views = {name: view._replace(axes=change(view.axes)) for name, view in value.views.items()}
    return _Value(value.origin, views)


def _with_first_axes(value: _Value, first: Mapping[str, Axes]) -> _Value:
    views = {
        name: view._replace(axes=(first.get(name, ()), *view.axes[1:]))
        for name, view in value.views.items()
    }
    return _Value(value.origin, views)


def _ranks(variables: Sequence[Any]) -> list[int]:
    return [len(getattr(var.aval, "shape", ())) for var in variables]


def _called(equation: Any) -> Any:
    """The body of `jit`, `checkpoint`, a function with a custom gradient, and the like."""
    for program in inner_jaxprs(equation):
        body = getattr(program, "jaxpr", program)
        pairs = (body.invars, equation.invars), (body.outvars, equation.outvars)
        if all(_ranks(inner) == _ranks(outer) for inner, outer in pairs):
            return body
    return None


def _is_repeated(equation: Any, view: _WeightView) -> bool:
    """Whether arithmetic spreads the weight over a larger operand, as it does a bias."""
    shape = equation.outvars[0].aval.shape
    is_arithmetic = equation.primitive.name in ("add", "sub", "mul", "div")
    lacks_axis = any(size > 1 and not own for size, own in zip(shape, view.axes, strict=False))
    return is_arithmetic and lacks_axis


def _unless_single(axes: Sequence[Axes], equation: Any) -> tuple[Axes, ...]:
    """An axis that is cut down to one entry no longer stands for the weight's."""
    shape = equation.outvars[0].aval.shape
    return tuple(own if size > 1 else () for own, size in zip(axes, shape, strict=True))


def _moved(equation: Any, axes: tuple[Axes, ...], own_shape: Axes) -> tuple[Axes, ...] | None:
    """The axes after an operation that only rearranges them. None for any other."""
    params = equation.params
    match equation.primitive.name:
        case "transpose":
            return tuple(axes[axis] for axis in params["permutation"])
        case "squeeze":
            return tuple(own for axis, own in enumerate(axes) if axis not in params["dimensions"])
        case "unstack":
            return (*axes[: params["axis"]], *axes[params["axis"] + 1 :])
        case "stack":
            return (*axes[: params["axis"]], (), *axes[params["axis"] :])
        case "broadcast_in_dim":
            places = dict(zip(params["broadcast_dimensions"], axes, strict=True))
            return tuple(places.get(axis, ()) for axis in range(equation.outvars[0].aval.ndim))
        case "reshape":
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
    name, params = equation.primitive.name, equation.params
    if name == "conv_general_dilated":
        outputs, *summed = params["dimension_numbers"].rhs_spec
        return [_Factor((), ()), _Factor(summed, (outputs,))]
    groups: Sequence[int] = ()
    if name == "dot_general":
        numbers = params["dimension_numbers"]
    elif name == "ragged_dot_general":
        ragged = params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        return []
    sides = zip(*numbers, ((), groups), _ranks(equation.invars[:2]), strict=True)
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
    """None if the product takes the weight as a vector, or as a part of its other operand."""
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
