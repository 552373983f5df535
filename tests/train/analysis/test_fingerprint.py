import jax
import jax.numpy as jnp

from quadriga.train.analysis.fingerprint import fingerprint


def test_searches_from_either_side_are_told_apart():
    def search(side):
        return fingerprint(jax.make_jaxpr(lambda x: jnp.searchsorted(jnp.arange(3), x, side))(1))

    assert search("left") == search("left") != search("right")
