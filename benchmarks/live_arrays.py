"""The most bytes that a traced program holds at once, for a device that is not at hand.

It follows the operations in their order, and frees each array after its last use. Nothing is fused
or updated in place, so it errs high. It leaves out the libraries' own scratch memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from quadriga.train.core.jaxpr import inner_jaxprs, open_jaxpr, scan_carry

_VIEWS = ("reshape", "squeeze", "stop_gradient", "name", "optimization_barrier")
"""These give their operands' own memory."""


@dataclass
class _Array:
    size_bytes: int
    first: int
    last: int


def peak_bytes(program: Any) -> int:
    """The arguments are not counted."""
    body = open_jaxpr(program)
    body, _ = dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)
    timeline = _Timeline()
    timeline.use(timeline.run(body, [None] * len(body.invars)))
    changes = np.zeros(timeline.now + 2, np.int64)
    for array in timeline.arrays:
        changes[[array.first, array.last + 1]] += array.size_bytes, -array.size_bytes
    return int(changes.cumsum().max())


class _Timeline:
    def __init__(self) -> None:
        self.now = 0
        self.arrays: list[_Array] = []

    def run(self, body: Any, inputs: Sequence[_Array | None]) -> list[_Array | None]:
        values = dict(zip(map(id, body.invars), inputs, strict=True))
        for equation in body.eqns:
            results = self._apply(equation, [values.get(id(var)) for var in equation.invars])
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return [values.get(id(var)) for var in body.outvars]

    def use(self, arrays: Sequence[_Array | None]) -> None:
        for array in filter(None, arrays):
            array.last = self.now
        self.now += 1

    def _apply(self, equation: Any, inputs: list[_Array | None]) -> Sequence[_Array | None]:
        bodies, primitive = list(map(open_jaxpr, inner_jaxprs(equation))), equation.primitive
        if primitive.name in _VIEWS:
            return inputs
        if bodies and primitive not in (jax.lax.scan_p, jax.lax.while_p, jax.lax.cond_p):
            return self.run(bodies[0], inputs)
        # A loop holds its operands and all of its results through one turn of its body.
        results = self._made(equation.outvars)
        for body in bodies:
            whole = scan_carry(equation).stop if primitive is jax.lax.scan_p else len(body.invars)
            self.use(self.run(body, [*[None] * whole, *self._made(body.invars[whole:])]))
        self.use([*inputs, *results])
        return results

    def _made(self, variables: Sequence[Any]) -> list[_Array]:
        sizes = (var.aval.size * var.aval.dtype.itemsize for var in variables)
        made = [_Array(size, self.now, self.now) for size in sizes]
        self.arrays += made
        return made
