import functools

import jax
import numpy as np
import pytest

from quadriga.lm import build, generate
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.sample import continuation, sample
from quadriga.lm.tools.stored import open_model
from quadriga.wire.errors import InputError
from tests.support.language_models import random_model, tiny_config
from tests.support.training.small_tasks import offset_task, train

RECIPES = {
    "gpt2": (
        {"architecture": "gpt2", "tokenizer": "byte", "dropout": 0.02},
        {"optimizer": {"learning_rate": 0.01, "schedule": "cosine"}, "ema": 0.5},
    ),
    "modern": ({}, {"optimizer": {"name": "muon", "learning_rate": 0.03, "schedule": "linear"}}),
}


@pytest.fixture(scope="module", params=RECIPES)
def trained(request, rhyme, tmp_path_factory):
    args, keys = RECIPES[request.param]
    task = build(rhyme, layers=1, heads=2, width=32, context=13, **args)
    folder = tmp_path_factory.mktemp("checkpoints")
    return train(task, steps=400, batch_size=16, diagnostics_every=0, checkpoints=folder, **keys)


def test_the_model_learns_its_text(trained):
    assert trained.history[0]["perplexity"] > 10
    assert trained.metrics["eval/perplexity"] < 1.3
    assert trained.metrics["eval/perplexity"] == pytest.approx(np.exp(trained.metrics["eval/loss"]))


def test_the_likeliest_continuation_recites_the_text_beyond_the_context(trained):
    text = sample(trained.checkpoint, "one for the mö", 30, temperature=0, top_k=0, seed=0)
    assert text == "one for the mönch, two at a play\none for the"


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["modern"], indirect=True)
def test_the_seed_decides_a_sample_unless_a_filter_leaves_no_choice(trained):
    hot = functools.partial(sample, trained.checkpoint, "two at", 7, temperature=50.0)
    assert hot(top_k=0, seed=1) == hot(top_k=999, seed=1) != hot(top_k=0, seed=2)
    assert hot(top_k=1, seed=3) == hot(top_k=0, top_p=0.01, seed=3) == "two at a play"


@pytest.mark.parametrize("trained", ["modern"], indirect=True)
def test_a_sample_needs_no_prompt(trained):
    assert sample(trained.checkpoint, "", 7, temperature=0, top_k=0, seed=0) == "one for"


@pytest.mark.parametrize("trained", ["gpt2"], indirect=True)
def test_evaluate_repeats_the_job_s_figure_with_the_averaged_weights(trained, rhyme):
    result = evaluate(trained.checkpoint, [rhyme], held_out=True)
    assert result["ema"]
    assert result["loss"] == pytest.approx(trained.metrics["eval/loss"], rel=1e-4)
    with pytest.raises(InputError, match=r"--context is 14\. The model takes 13 at most"):
        evaluate(trained.checkpoint, [rhyme], context=14)


@pytest.mark.slow
def test_past_the_context_each_token_follows_from_the_newest_ones():
    model = random_model(tiny_config("llama", context=12, vocabulary_size=40))
    logits = jax.jit(lambda model, window: model(window[None])[0])
    tokens = [3, 1]
    for _ in range(20):
        recent = tokens[-12:]
        tokens.append(
            int(logits(model, np.pad(recent, (0, 12 - len(recent))))[len(recent) - 1].argmax())
        )

    assert len(set(tokens[12:])) > 1
    greedy = functools.partial(generate, model, temperature=0)
    assert continuation(greedy, [3, 1], 20, context=12, seed=0) == tokens[2:]
    assert continuation(greedy, tokens[:15], 7, context=12, seed=0) == tokens[15:]


def test_a_checkpoint_of_another_task_is_refused(tmp_path):
    train(offset_task({"x": np.ones(8)}), steps=1, checkpoints=tmp_path)
    with pytest.raises(InputError, match="not from lm"):
        open_model(str(tmp_path))


def test_a_job_s_id_is_not_sent_to_the_hub_but_told_where_its_checkpoint_is():
    with pytest.raises(InputError, match="`quadriga status ID` shows the path"):
        open_model("3f9c2a7be014")
