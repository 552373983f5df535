"""Tells a mean from a sum by reading the loss's program. It needs no values and compiles nothing.

If every example came k times, each value in the program would grow as k to some power: 0 for a
mean and 1 for a sum. Two traces, one with twice the examples, show which axes and constants
follow the batch. A value that these rules cannot follow has no power, and proves nothing.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from quadriga.train.core.jaxpr import CALLS, inner_jaxprs, scan_carry
from quadriga.train.models.layout import Leaves

FEWEST_EXAMPLES = 16
"""With fewer, a constant such as n - 1 would not seem to follow the batch's size n."""
LEAST_POWER_OF_A_SUM = 0.9

_ZERO = -math.inf
"""The power of 0 and of fillers such as NaN, which leave any sum's power as it is."""
_LOGARITHMIC = 0.01
_COLLECTIVES = {"psum", "psum_invariant", "all_gather"}
_KEEP_POWER = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "split", "concatenate"),
    *("convert_element_type", "copy", "stop_gradient", "name", "neg", "real", "pvary"),
    *("add", "add_any", "sub", *_COLLECTIVES),
}
_PICKS = {"slice", "dynamic_slice", "gather", "reduce_max", "reduce_min"}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "abs": 1.0}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
_ADDS_TO = {("add", 0), ("add", 1), ("sub", 0)}
_UPDATE_OPERAND = {"scatter": 2, "dynamic_update_slice": 1, "pad": 0}


class Dependence(enum.IntEnum):
    """How a value depends on the examples."""

    NONE = 0
    BY_EXAMPLE = 1
    LINEAR = 2
    """A sum of values by example, with constant factors and terms."""
    OTHER = 3


class LossGrowth(NamedTuple):
    power: float | None
    dependence: Dependence
    spans_devices: bool = False
    """Whether a collective has brought in the examples of all devices."""
    has_fixed_size: bool = False
    """Whether a sum was divided by a number of examples that is written out."""

    @property
    def is_sum(self) -> bool:
        return self.power is not None and self.power >= LEAST_POWER_OF_A_SUM

    @property
    def is_mean(self) -> bool:
        """Whether cutting the batch provably leaves the result as it is."""
        return self.power == 0 and self.dependence <= Dependence.LINEAR


UNKNOWN = LossGrowth(None, Dependence.OTHER)


def loss_growth(
    loss: Callable[..., Any],
    leaves: Leaves,
    sample: Mapping[str, Any],
    axis_env: Sequence[tuple[str, int]],
    batch_size: int,
    *,
    train: bool,
) -> LossGrowth:
    """How the scalar `loss(leaves, batch, key, step, train=...)` grows with its batch.

    `sample` is one microbatch.
    """
    size = len(next(iter(sample.values())))

    def trace(examples: int) -> Any:
        batch = {
            name: jax.ShapeDtypeStruct((examples, *rows.shape[1:]), jnp.result_type(rows))
            for name, rows in sample.items()
        }
        return jax.make_jaxpr(functools.partial(loss, train=train), axis_env=axis_env)(
            leaves, batch, jax.random.key(0), np.int32(1)
        )

    examples = size * math.ceil(FEWEST_EXAMPLES / size)
    try:
        small, large = trace(examples), trace(2 * examples)
    except Exception:  # The loss fits only its own batch size.
        return UNKNOWN
    constant = LossGrowth(0, Dependence.NONE)
    fields = [
        LossGrowth(-1 if _are_shares(sample[n]) else 0, Dependence.BY_EXAMPLE)
        for n in sorted(sample)
    ]
    inputs = [*[constant] * len(leaves), *fields, constant, constant]
    return _GrowthRules(sample, batch_size).outputs(small, large, inputs)[0]


def _are_shares(field: Any) -> bool:
    """Weights that a data function has normalized make a sum a mean."""
    is_float = np.issubdtype(field.dtype, np.floating)
    return is_float and abs(float(np.sum(field)) - 1) < 1e-4 and 0 <= field.min() <= field.max() < 1


class _GrowthRules:
    def __init__(self, sample: Mapping[str, Any], batch_size: int) -> None:
        # A mean may also be halved, or taken over the tokens or pixels of each example.
        shapes = [rows.shape for rows in sample.values()]
        each = {2, *(math.prod(s[1:end]) for s in shapes for end in range(1, len(s) + 1))} - {0}
        # Not for 1 and 2, as half a sum of squares is no mean.
        self._batch_sizes = {batch_size * count for count in each if batch_size > 2}
        size = shapes[0][0]
        # A multiple of a microbatch's size may be the batch's, which makes no mean.
        self._sizes = self._batch_sizes if size == batch_size else {size} - {1, 2}

    def outputs(self, small: Any, large: Any, inputs: Sequence[LossGrowth]) -> list[LossGrowth]:
        first, second = (getattr(program, "jaxpr", program) for program in (small, large))
        if _outline(first) != _outline(second):  # As with a Python loop over the examples.
            return [UNKNOWN] * len(first.outvars)
        constants = zip(getattr(small, "consts", ()), getattr(large, "consts", ()), strict=True)
        known = dict(zip(first.invars, inputs, strict=True))
        known |= zip(first.constvars, (_of_constant(*pair) for pair in constants), strict=False)

        def read(var: Any, twin: Any) -> LossGrowth:
            if isinstance(var, core.Literal) and isinstance(twin, core.Literal):
                return _of_constant(var.val, twin.val)
            return UNKNOWN if isinstance(var, core.Literal) else known.get(var, UNKNOWN)

        for equation, twin in zip(first.eqns, second.eqns, strict=True):
            operands = list(map(read, equation.invars, twin.invars))
            known |= zip(equation.outvars, self._results(equation, twin, operands), strict=True)
        return list(map(read, first.outvars, second.outvars))

    def _results(self, equation: Any, twin: Any, operands: list[LossGrowth]) -> list[LossGrowth]:
        name = equation.primitive.name
        if name in CALLS:
            return self.outputs(next(inner_jaxprs(equation)), next(inner_jaxprs(twin)), operands)
        before = list(map(_doublings, equation.invars, twin.invars))
        spans = name in _COLLECTIVES or any(operand.spans_devices for operand in operands)
        results = []
        for after in map(_doublings, equation.outvars, twin.outvars):
            power = _power(equation, twin, [operand.power for operand in operands], before, after)
            is_fixed = any(operand.has_fixed_size for operand in operands)
            if power and power >= 1 and not after and self._divides_by_size(equation, twin, spans):
                power, is_fixed = power - 1, True
            kinds = [operand.dependence for operand in operands]
            pools = after < max(before, default=0)
            results.append(LossGrowth(power, _dependence(name, kinds, pools), spans, is_fixed))
        return self._with_totals(equation, twin, operands, results) if name == "scan" else results

    def _with_totals(
        self, equation: Any, twin: Any, operands: list[LossGrowth], results: list[LossGrowth]
    ) -> list[LossGrowth]:
        """A scan's `results`, with a power for each carry that only adds something in each pass."""
        carry, programs = scan_carry(equation), (equation.params["jaxpr"], twin.params["jaxpr"])
        small, large = (getattr(program, "jaxpr", program) for program in programs)
        if _outline(small) != _outline(large) or not equation.params["length"]:
            return results
        totals = _totals(small, carry)
        if not totals:
            return results
        inputs = list(operands)
        inputs[carry] = [
            UNKNOWN if i in totals else results[i] for i in range(len(operands[carry]))
        ]
        first, second = (
            body.replace(outvars=[body.eqns[step].invars[side] for step, side in totals.values()])
            for body in (small, large)
        )
        passes = math.log2(twin.params["length"] / equation.params["length"])
        found = list(results)
        for place, term in zip(totals, self.outputs(first, second, inputs), strict=True):
            start = operands[carry][place].power
            if term.power is not None and start is not None:
                power = max(start, term.power + passes)
                found[place] = term._replace(power=power, dependence=Dependence.OTHER)
        return found

    def _divides_by_size(self, equation: Any, twin: Any, spans_devices: bool) -> bool:
        """As in `errors.sum() / 32`, which is a mean for as long as the sum is over 32 examples."""
        name = equation.primitive.name
        if name not in ("div", "mul"):
            return False
        sizes = self._sizes | self._batch_sizes if spans_devices else self._sizes
        wanted = sizes if name == "div" else {1 / size for size in sizes}
        return any(
            all(_is_number(var, number) for var in pair)
            for pair in zip(equation.invars, twin.invars, strict=True)
            for number in wanted
        )


def _totals(body: Any, carry: slice) -> dict[int, tuple[int, int]]:
    """For each carry that a pass only adds to: the equation that adds, and the term's side."""
    olds = {var: place for place, var in enumerate(body.invars[carry])}
    totals = {}
    for step, equation in enumerate(body.eqns):
        name = equation.primitive.name
        for side, var in enumerate(equation.invars):
            if isinstance(var, core.Var) and var in olds:
                if name == "convert_element_type":
                    olds[equation.outvars[0]] = olds[var]
                elif (name, side) in _ADDS_TO and equation.outvars[0] is body.outvars[olds[var]]:
                    totals[olds[var]] = (step, 1 - side)
    return totals


def _is_number(var: Any, number: float) -> bool:
    is_scalar = isinstance(var, core.Literal) and not np.ndim(var.val)
    return is_scalar and math.isclose(abs(var.val), number, rel_tol=1e-6)


def _outline(body: Any) -> list[Any]:
    steps = [(e.primitive, len(e.invars), len(e.outvars)) for e in body.eqns]
    return [len(body.constvars), len(body.invars), len(body.outvars), *steps]


def _doublings(small: Any, large: Any) -> float:
    """How many of an array's axes run over the examples."""
    sizes = [math.prod(getattr(var.aval, "shape", ())) for var in (small, large)]
    return math.log2(sizes[1] / sizes[0]) if all(sizes) else 0.0


def _of_constant(small: Any, large: Any) -> LossGrowth:
    if (small is large and np.ndim(small)) or not jnp.issubdtype(
        jnp.result_type(small), jnp.number
    ):
        return LossGrowth(0, Dependence.NONE) if np.shape(small) == np.shape(large) else UNKNOWN
    first, second = np.abs(np.asarray(small)), np.abs(np.asarray(large))
    if np.array_equal(first, second, equal_nan=first.dtype.kind == "f"):
        is_filler = not first.ndim and not 0 < first < math.inf
        return LossGrowth(_ZERO if is_filler else 0, Dependence.NONE)
    if first.ndim or not (first > 0 and second > 0):
        return UNKNOWN
    return LossGrowth(round(math.log2(float(second) / float(first)), 2), Dependence.NONE)


def _power(
    equation: Any, twin: Any, given: list[float | None], before: list[float], after: float
) -> float | None:
    """`before` and `after` count the axes of examples in the operands and in the result."""
    name, params = equation.primitive.name, equation.params
    if name == "log":
        return 0 if given[0] in (0, _ZERO) else _LOGARITHMIC
    powers = [power for power in (given[:1] if name in _PICKS else given) if power is not None]
    if name in _PICKS:
        return powers[0] if powers else None
    if len(powers) < len(given):
        return None
    if name in _KEEP_POWER or name == "max":
        return max(powers)
    if name in _ROOTS or name == "integer_pow":
        exponent: float = _ROOTS.get(name) or params["y"]
        return None if powers[0] == _ZERO else powers[0] * exponent
    if name == "mul":
        return sum(powers)
    if name == "div":
        return None if powers[1] == _ZERO else powers[0] - powers[1]
    if name in ("reduce_sum", "dot_general"):
        summed = _summed_doublings(equation, twin)
        # Among pairs of examples, a mask may pick one of each row or a share of it.
        return None if summed and max(before) > 1.5 else sum(powers) + summed
    if name in _COMPARISONS and (len(powers) == 1 or _ZERO in powers):
        return 0
    if name == "select_n":
        cases = set(powers[1:]) - {_ZERO} or {_ZERO}
        return cases.pop() if len(cases) == 1 else None
    if set(powers) - {0, _ZERO} or _depends_on_position(equation, twin, before, after):
        return None
    return 0


def _summed_doublings(equation: Any, twin: Any) -> float:
    params = equation.params
    axes = params["axes"] if "axes" in params else params["dimension_numbers"][0][0]
    small, large = (math.prod(e.invars[0].aval.shape[a] for a in axes) for e in (equation, twin))
    return math.log2(large / small) if small and large else 0.0


def _depends_on_position(equation: Any, twin: Any, before: list[float], after: float) -> bool:
    """Whether it might treat an example otherwise than its copy, or add up examples."""
    name, params = equation.primitive.name, equation.params
    if name in ("iota", "sort") or name.startswith("cum"):
        axis = params.get("dimension", params.get("axis"))
        return bool(equation.outvars[0].aval.shape[axis] != twin.outvars[0].aval.shape[axis])
    if name in _UPDATE_OPERAND:
        return before[_UPDATE_OPERAND[name]] != after
    if name.startswith("scatter"):
        return True
    return after < max(before, default=0)


def _dependence(name: str, operands: list[Dependence], pools: bool) -> Dependence:
    most = max(operands, default=Dependence.NONE)
    on_examples = [operand for operand in operands if operand]
    if most in (Dependence.NONE, Dependence.OTHER):
        return most
    if most == Dependence.BY_EXAMPLE:
        return (
            most if not pools else Dependence.LINEAR if name == "reduce_sum" else Dependence.OTHER
        )
    scales = len(on_examples) == 1 and (name == "mul" or (name == "div" and not operands[1]))
    adds = (name in _KEEP_POWER or name == "reduce_sum") and set(on_examples) == {most}
    return most if scales or adds else Dependence.OTHER
