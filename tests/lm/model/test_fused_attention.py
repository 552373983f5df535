import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.lm.model.fused_attention import DOCUMENTS_AT_ONCE, cudnn
from tests.lm.model.test_attention import by_definition
from tests.support.language_models import assert_trees_close
from tests.support.training.accelerators import gpu, pretending


@pytest.mark.parametrize("window", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_cudnns_offsets_are_right_for_grouped_queries_and_any_number_of_documents(window):
    rng, length = np.random.default_rng(0), 2 * DOCUMENTS_AT_ONCE + 4
    q, grad = jnp.bfloat16(rng.normal(size=(2, 3, 4, length, 8)))
    k, v = jnp.bfloat16(rng.normal(size=(2, 3, 2, length, 8)))
    places = np.arange(length, dtype=np.int32)
    few = [places * 0, places // 10, 5 + 2 * (places > 0)]
    many = [places // 2, places * 0, np.minimum(places, length - 3)]

    def with_gradients(kernel, dtype, segments):
        value, backward = jax.vjp(lambda *x: kernel(*x, segments, window), *map(dtype, (q, k, v)))
        return value, backward(dtype(grad))

    run = jax.jit(with_gradients, static_argnums=(0, 1))
    with pretending(gpu("9.0")):
        for segments in map(np.stack, (few, many)):
            wanted = run(by_definition, jnp.float32, segments)
            assert_trees_close(run(cudnn, jnp.bfloat16, segments), wanted, 0.02)
