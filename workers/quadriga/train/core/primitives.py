"""Recognizes JAX's primitives, and fails if JAX has changed them.

A primitive that went unrecognized would silently keep weights unsharded, or products in float32.
So equations are matched by primitive object, never by the name that they print.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import core as private_core
from jax._src import pjit, shard_map
from jax._src.lax import lax as private_lax
from jax._src.lax import parallel
from jax.extend import core

from quadriga.train.core.errors import TrainingError

# The private modules serve only for the few primitives that JAX does not export.
_MODULES = (core.primitives, lax, private_core, private_lax, parallel, pjit, shard_map)
_ADVICE = "Use the JAX version that Quadriga requires, with its default settings."


def primitive_set(names: str) -> frozenset[core.Primitive]:
    """Maps "add scan" to the objects `add_p` and `scan_p`. Raises if JAX lacks one."""
    return frozenset(map(_primitive, names.split()))


def _primitive(name: str) -> Any:
    for module in _MODULES:
        if found := getattr(module, f"{name}_p", None):
            return found
    raise TrainingError(f"JAX {jax.__version__} has no primitive {name}_p. {_ADVICE}")


JIT, REMAT, RAGGED_DOT = map(_primitive, ("jit", "remat", "ragged_dot_general"))
CUSTOM_GRADIENTS = primitive_set("custom_jvp_call custom_vjp_call")
CALLS = CUSTOM_GRADIENTS | primitive_set("jit remat closed_call")
"""These run one inner jaxpr on their operands."""
CONTROL_FLOW = primitive_set("scan while cond shard_map")
PRODUCTS = primitive_set("dot_general conv_general_dilated")
RESHAPES = primitive_set("transpose reshape squeeze broadcast_in_dim")
IDENTITIES = primitive_set("convert_element_type copy stop_gradient pvary")
"""These keep their operand's shape and, up to rounding, its values."""


@functools.cache
def check_jax_primitives() -> None:
    """Raises if JAX still has a primitive, but its public function traces to another one."""
    probes: list[tuple[core.Primitive, Any]] = [
        (JIT, jax.jit(lambda x: -x)),
        (REMAT, jax.checkpoint(lambda x: -x)),
        (lax.scan_p, lambda x: lax.scan(lambda carry, row: (carry, -row), x, x)),
        (lax.dot_general_p, lambda x: x @ x),
        (lax.dot_general_p, lambda x: jnp.einsum("bij,bjk->bik", x, x)),
        (lax.conv_general_dilated_p, lambda x: lax.conv(x, x, (1,), "VALID")),
        (lax.all_gather_p, lambda x: lax.all_gather(x, "devices")),
    ]
    for expected, function in probes:
        with jax.disable_jit(False):
            trace = jax.make_jaxpr(function, axis_env=[("devices", 2)])
            equations = trace(jax.ShapeDtypeStruct((2, 2, 2), jnp.float32)).eqns
        # A hidden jaxpr is refused later, and only in a loss where it matters.
        if not any(e.primitive is expected or any(hidden_jaxprs(e.params)) for e in equations):
            found = ", ".join(str(equation.primitive) for equation in equations)
            raise TrainingError(f"JAX {jax.__version__} traces {expected} as {found}. {_ADVICE}")


def is_pallas_kernel(equation: Any) -> bool:
    # Pallas is slow to import, and a loss that calls a kernel has imported it already.
    if "jax.experimental.pallas" not in sys.modules:
        return False
    return equation.primitive is sys.modules["jax._src.pallas.pallas_call"].pallas_call_p


def hidden_jaxprs(params: dict[str, Any]) -> Iterator[Any]:
    """The jaxprs that an equation keeps inside other objects, where they cannot be replaced.

    JAX's solvers, such as `custom_linear_solve`, are exempt: they are meant to run as written.
    """

    def search(node: Any, is_hidden: bool) -> Iterator[Any]:
        if isinstance(node, core.ClosedJaxpr | core.Jaxpr):
            yield from [node] if is_hidden else []
        elif isinstance(node, jax.stages.Traced):
            yield node.jaxpr
        elif type(node).__module__ != lax.custom_root.__module__:
            fields = getattr(node, "params", node)  # As in the primitives of `jax_remat3`.
            items = tuple(fields.values()) if isinstance(fields, dict) else node
            for item in items if isinstance(items, tuple | list) else ():
                yield from search(item, is_hidden or type(node) is not tuple)

    for param in params.values():
        yield from search(param, is_hidden=False)


def cannot_enter(equation: Any, consequence: str) -> TrainingError:
    return TrainingError(
        f"The loss uses the JAX primitive {equation.primitive}, whose body Quadriga cannot "
        f"rewrite, so {consequence}. Do without it in the loss. If it is JAX's own: {_ADVICE}"
    )
