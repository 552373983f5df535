"""Transformations of jaxprs."""

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.jaxpr import all_equations, inlined
from quadriga.train.core.primitives import JIT


def test_inlining_keeps_results_and_leaves_only_calls_that_use_a_ref():
    @jax.jit
    def twice_used(x):
        return jnp.linalg.norm(x) * np.arange(3.0), x

    @jax.jit
    def with_ref(x):
        ref = jax.new_ref(jnp.zeros(3))
        jax.lax.fori_loop(0, 3, lambda i, _: ref.__setitem__(i, x[i] * i), None)
        return ref[...]

    def function():
        first, same = twice_used(jnp.array([3.0, 0.0, 4.0]))
        looped = jax.lax.scan(lambda x, _: (twice_used(x)[0], None), same, length=2)[0]
        return twice_used(first)[0] + with_ref(looped)

    np.testing.assert_allclose(jax.jit(lambda: inlined(function))(), function(), rtol=1e-6)
    equations = all_equations(jax.make_jaxpr(lambda: inlined(function))())
    assert [e.params["name"] for e in equations if e.primitive is JIT] == ["with_ref"]
