import jax
import numpy as np
import pytest

from quadriga.lm.sampler.draw import draw
from tests.support.hugging_face import libraries

DRAWS = 4000
LOGITS = np.float32(np.random.default_rng(0).normal(0, 3, 600))


def frequencies(logits, *filters):
    keys = jax.random.split(jax.random.key(0), DRAWS)
    tokens = jax.jit(jax.vmap(lambda key: draw(logits, key, *filters)))(keys)
    return np.bincount(tokens, minlength=len(logits)) / DRAWS


def assert_drawn_from(found, expected):
    assert not found[expected == 0].any()
    assert found[expected > 10 / DRAWS].all()
    deviation = np.sqrt(expected * (1 - expected) / DRAWS)
    assert (abs(found - expected) <= 4 * deviation + 2 / DRAWS).all()


def test_top_p_keeps_the_token_that_reaches_it_and_counts_within_top_k():
    logits = np.log(np.float32([0.05, 0.4, 0.1, 0.25, 0.2]))
    assert_drawn_from(frequencies(logits, 1.0, 3, 0.7), np.array([0, 0.4, 0, 0.25, 0]) / 0.65)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.3, 0, None), (2.0, 9, None), (1.0, 0, 0.8), (3.0, 30, 0.5)],
)
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p):
    torch, transformers = libraries()
    filters = [transformers.TemperatureLogitsWarper(temperature)]
    filters += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    filters += [transformers.TopPLogitsWarper(top_p)] if top_p else []
    scores = transformers.LogitsProcessorList(filters)(None, torch.tensor(LOGITS[None]))
    expected = scores.softmax(-1)[0].numpy()
    assert_drawn_from(frequencies(LOGITS, temperature, top_k, top_p), expected)


@pytest.mark.slow
def test_a_diverged_model_does_not_keep_the_draw_from_ending():
    assert draw(np.full(5, np.nan, np.float32), jax.random.key(0), 1.0, 0, 0.5) in range(5)
