"""Models whose layers differ in their window and their rotary positions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.lm import build
from quadriga.lm.families import FULL, SLIDING
from quadriga.lm.model.config import RopeScaling
from quadriga.lm.model.shared_prompts import SharedPrompts
from quadriga.lm.model.transformer import abstract_model
from quadriga.wire.errors import InputError
from tests.support.language_models import assert_trees_close, random_model, tiny_config
from tests.support.training.small_tasks import column, train

TOKENS = np.random.default_rng(0).integers(0, 10, (2, 8))


def mixed_config(**changes):
    return tiny_config("gemma3", sliding_window=3, layer_types=(SLIDING, FULL), **changes)


def test_a_token_reaches_only_as_far_as_the_window():
    model = random_model(tiny_config("mistral", layers=1, sliding_window=3))
    tokens = np.array([range(8), [0, 1, 9, 3, 4, 5, 6, 7]])
    first, second = jax.jit(lambda model: model(tokens))(model)
    assert np.flatnonzero(abs(first - second).max(axis=-1) > 1e-5).tolist() == [2, 3, 4]


def test_layers_of_one_kind_share_a_trace():
    model = abstract_model(mixed_config(layers=4))
    program = jax.make_jaxpr(lambda model: model.hidden_states(TOKENS))(model)
    layers = [id(e.params["jaxpr"]) for e in program.eqns if e.params.get("name") == "layer"]
    assert layers == layers[:2] * 2 and len(set(layers)) == 2


def test_the_flops_of_attention_count_only_the_keys_in_a_window():
    wide = dataclasses.replace(mixed_config(context=10), sliding_window=99)
    saved = wide.flops_per_token - mixed_config(context=10).flops_per_token
    assert saved == 12 * wide.width * (10 - 3)


def test_a_family_without_windows_refuses_one(rhyme):
    with pytest.raises(InputError, match=r"llama has no args\.sliding_window.*mistral"):
        build(rhyme, architecture="llama", sliding_window=4)


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_decoding_rows_at_different_positions_gives_the_states_of_a_whole_pass(scan):
    model, rows = random_model(mixed_config(scan=scan)), np.arange(2)[:, None]

    def decode(model, positions, caches):
        def attend(cache, q, k, v, window):
            cache = cache or [jnp.zeros((2, 8, *k.shape[1::2]))] * 2
            k, v = (
                old.at[rows, positions].set(new.swapaxes(1, 2))
                for old, new in zip(cache, (k, v), strict=True)
            )
            ages = positions[:, None, :, None] - np.arange(8)
            mask = (ages >= 0) & (ages < (window or 8))
            mixed = jax.nn.dot_product_attention(q.swapaxes(1, 2), k, v, mask=mask)
            return mixed.swapaxes(1, 2), (k, v)

        return model.decode(TOKENS[rows, positions], positions, 8, attend, caches)

    @jax.jit
    def both(model):
        last = np.array([[6], [4]])
        _, caches = decode(model, np.tile(np.arange(6), (2, 1)), None)
        whole = model.hidden_states(TOKENS).reshape(2, 8, -1)
        return decode(model, last, caches)[0], whole[rows, last]

    assert_trees_close(*both(model), 1e-4)


@pytest.mark.slow
def test_texts_that_share_a_prompt_keep_their_own_window_and_longrope_factors():
    factors = {"short_factor": (1, 1), "long_factor": (3, 9), "original_max_position_embeddings": 4}
    scaling = RopeScaling(rope_type="longrope", **factors)
    model = random_model(tiny_config("phi3", layers=1, sliding_window=3, rope_scaling=scaling))
    texts = [[0, 1, 2, 3], [0, 1, 4, 5, 6, 7]]

    @jax.jit
    def both(model):
        shared = SharedPrompts.of(jnp.array([2]), jnp.array([[2, 4]]), slots=8, longest=8)
        together = model.hidden_states(TOKENS[:1], shared=shared)
        return together[2:], jnp.vstack([model.hidden_states(TOKENS[:1, t])[2:] for t in texts])

    assert_trees_close(*both(model), 1e-4)


@pytest.mark.slow
def test_stacked_layers_of_two_kinds_train_and_decay_as_listed_ones(rhyme):
    def losses(scan, **keys):
        sizes = {"layers": 6, "heads": 2, "width": 8, "context": 6, "sliding_window": 2}
        task = build(rhyme, architecture="gemma3", scan=scan, **sizes)
        task = dataclasses.replace(task, eval_data=None)
        adamw = {"name": "adamw", "learning_rate": 0.01, "weight_decay": 10}
        return column(train(task, steps=4, batch_size=4, optimizer=adamw, **keys), "loss")

    stacked = losses(True, deterministic=True, devices=2)
    assert stacked == pytest.approx(losses(False), rel=1e-5)
