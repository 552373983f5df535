import jax
import numpy as np
import pytest

from quadriga.lm.model.shared_prompts import SharedPrompts
from tests.support.language_models import assert_trees_close, random_model, tiny_config

SHARED, LENGTHS = np.array([3, 0]), np.array([[2, 3, 1], [1, 1, 4]])
SLOTS, LONGEST = 10, 6


@pytest.mark.parametrize(
    "config", [tiny_config("gpt2", layers=1), tiny_config("llama", scan=True, remat=True)]
)
def test_texts_that_share_a_row_get_the_states_and_gradients_of_texts_by_themselves(config):
    rng = np.random.default_rng(0)
    tokens, weights = rng.integers(0, 11, (2, SLOTS)), rng.normal(size=(2, SLOTS, 16))
    texts, text_weights = np.zeros((6, LONGEST), int), np.zeros((6, LONGEST, 16))
    for row, shared in enumerate(SHARED):
        ends = shared + LENGTHS[row].cumsum()
        for index, (start, end) in enumerate(zip(ends - LENGTHS[row], ends, strict=True)):
            slots = [*range(shared), *range(start, end)]
            texts[3 * row + index, : len(slots)] = tokens[row, slots]
            text_weights[3 * row + index, shared : len(slots)] = weights[row, start:end]

    def together(model):
        layout = SharedPrompts.of(SHARED, LENGTHS, SLOTS, LONGEST)
        states = model.hidden_states(tokens, shared=layout).reshape(weights.shape)
        return (states * weights).sum(where=layout.continuation[..., None] >= 0)

    def apart(model):
        return (model.hidden_states(texts).reshape(text_weights.shape) * text_weights).sum()

    model = random_model(config)
    assert_trees_close(*(jax.jit(jax.value_and_grad(f))(model) for f in (together, apart)), 1e-4)
