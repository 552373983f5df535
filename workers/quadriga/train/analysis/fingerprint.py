"""An exact digest of traced programs: equal digests compute the same, with the same constants."""

import dataclasses
import enum
import functools
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax._src.named_sharding import UnspecifiedValue
from jax.experimental.layout import Layout
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from quadriga.train.core.jaxpr import open_jaxpr
from quadriga.train.core.primitives import CUSTOM_GRADIENTS, REMAT
from quadriga.train.models.layout import is_key

_TOLD_BY_REPR = (
    *(type(None), bool, int, float, complex, str, bytes, slice, range, enum.Enum, np.dtype),
    *(AbstractMesh, Layout, Mesh, NamedSharding, PartitionSpec, UnspecifiedValue, PyTreeDef),
)
# These params matter only to differentiation, or are functions whose jaxpr stands beside them.
_UNUSED_PARAMS = {
    **dict.fromkeys(CUSTOM_GRADIENTS, ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")),
    REMAT: ("policy",),
    jax.lax.reduce_p: ("computation",),
}


class _OpaqueError(Exception):
    """A value cannot be told from another that would act differently."""


def fingerprint(*values: Any) -> str | None:
    """Digests jaxprs that will not be differentiated further, arrays, and plain values.

    Returns None if they hold anything whose effect cannot be seen, such as a callback to Python,
    or a primitive that some other library lowers.
    """
    try:
        return _digest(_Describer().text(values))
    except (_OpaqueError, TypeError, ValueError):  # The last two: an array that cannot be read.
        return None


class _Describer:
    def __init__(self) -> None:
        self._primitives = _own_primitives(len(sys.modules))
        self._known: dict[int, tuple[Any, str]] = {}
        """By id. Each value is kept, so that its id is not given to another."""

    def text(self, value: Any) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = value, self._describe(value)
        return self._known[id(value)][1]

    def _describe(self, value: Any) -> str:
        kind = type(value).__name__
        if isinstance(value, _TOLD_BY_REPR):
            return f"{kind}:{value!r}"
        if type(value).__module__ == "jax._src.flattree" and all(x is None for x in value):
            return repr(value)  # How JAX 0.12 divides a scan's operands and results.
        if type(value).__module__ == "jax._src.numpy.hijax":  # Such as JAX 0.12's searchsorted.
            return kind + self.text((value.params, value.in_avals, value.out_aval))
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            return self._program(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return _array(value)
        if isinstance(value, jax.core.ShapedArray):
            return f"{value!r}{value.sharding.spec}"
        if isinstance(value, jax.ref.AbstractRef):  # A Pallas kernel's operand.
            return kind + self.text((value.inner_aval, value.memory_space, value.kind))
        if hasattr(value, "seed") and hasattr(value, "tag") and kind == "PRNGImpl":
            return self.text((value.name, _own_name(value.seed)))
        if isinstance(value, tuple | list):
            return f"{kind}({','.join(map(self.text, value))})"
        if isinstance(value, Mapping):
            return f"{kind}({','.join(sorted(map(self.text, value.items())))})"
        if isinstance(value, set | frozenset):
            return f"{kind}({','.join(sorted(map(self.text, value)))})"
        if isinstance(value, type):
            return _own_name(value)
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return _own_name(type(value)) + self.text(fields)
        raise _OpaqueError(kind)

    def _program(self, program: Any) -> str:
        body = open_jaxpr(program)
        inputs = [*body.constvars, *body.invars]
        numbers = {var: number for number, var in enumerate(inputs)}

        def read(var: Any) -> str:
            if isinstance(var, core.Literal):
                return self.text(var.aval) + self.text(var.val)
            return str(numbers[var])

        lines = [self.text(getattr(program, "consts", ())), self.text([var.aval for var in inputs])]
        for equation in body.eqns:
            if equation.primitive not in self._primitives:
                raise _OpaqueError(equation.primitive.name)
            unused = _UNUSED_PARAMS.get(equation.primitive, ())
            params = [f"{k}={self.text(v)}" for k, v in equation.params.items() if k not in unused]
            operands = list(map(read, equation.invars))
            lines.append(f"{equation.primitive.name}{sorted(params)}{operands}{equation.ctx!r}")
            for var in equation.outvars:
                numbers[var] = len(numbers)
        return _digest("\n".join([*lines, *map(read, body.outvars)]))


def _array(array: Any) -> str:
    values = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    digest = hashlib.sha256(values.ravel().view(np.uint8).data).hexdigest()
    return f"{array.dtype}{array.shape}{digest}"


def _is_own(module: str) -> bool:
    return module.partition(".")[0] in ("jax", "jaxlib", "numpy", "ml_dtypes", "quadriga")


def _own_name(definition: Any) -> str:
    """Names a class or function of JAX or Quadriga, whose version says what it does."""
    if not _is_own(definition.__module__):
        raise _OpaqueError(definition.__qualname__)
    return f"{definition.__module__}.{definition.__qualname__}"


@functools.lru_cache(maxsize=1)
def _own_primitives(imported: int) -> set[core.Primitive]:
    """Searches again only when the number of `imported` modules has changed."""
    modules = [module for name, module in list(sys.modules.items()) if _is_own(name) and module]
    members = (member for module in modules for member in list(vars(module).values()))
    return {member for member in members if issubclass(type(member), core.Primitive)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
