import jax
import numpy as np
import optax
import pytest

from quadriga.lm.model.cross_entropy import cross_entropy
from tests.support.language_models import assert_trees_close


@pytest.mark.parametrize("chunks", [1, 4])
def test_any_number_of_chunks_gives_the_plain_loss_and_gradients(chunks):
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(10, 5))), np.float32(rng.normal(size=(5, 7)))
    targets, weights = rng.integers(0, 7, 10), np.float32(rng.integers(0, 3, 10))

    def ours(x, kernel):
        return cross_entropy(x, kernel, targets, weights, chunks) / 3

    def plain(x, kernel):
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, targets) @ weights / 3

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, kernel) for f in (ours, plain))
    assert_trees_close(found, expected)
    assert_trees_close(jax.jit(ours)(x, kernel), expected[0])


def test_the_logits_of_a_large_batch_never_all_exist():
    tokens, vocabulary = 8192, 50_257
    shapes = [((tokens, 64), "f4"), ((64, vocabulary), "f4"), ((tokens,), "i4"), ((tokens,), "f4")]
    lowered = jax.jit(jax.grad(cross_entropy, (0, 1))).lower(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < tokens * vocabulary * 4 / 3
