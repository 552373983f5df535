import jax
import numpy as np
import pytest

from quadriga.lm import build
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.sample import generate, sample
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


@pytest.mark.parametrize("trained", ["modern"], indirect=True)
def test_the_seed_decides_a_sample_unless_top_k_leaves_no_choice(trained):
    stored = open_model(trained.checkpoint)
    model, tokenizer = stored.load(), stored.tokenizer
    prompt = tokenizer.encode("two at").tolist()
    hot = [
        generate(model, prompt, 10, 50.0, top_k, seed) for top_k, seed in [(0, 1), (999, 1), (0, 2)]
    ]
    assert hot[0] == hot[1] != hot[2]
    assert tokenizer.decode(generate(model, prompt, 10, 50.0, top_k=1, seed=3)) == " a play\non"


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


@pytest.mark.parametrize(
    "architecture", ["llama", *(pytest.param(a, marks=pytest.mark.slow) for a in RECIPES)]
)
def test_the_cache_gives_the_tokens_of_whole_passes_also_past_the_context(architecture):
    model = jax.tree.map(jax.numpy.asarray, random_model(tiny_config(architecture, context=12)))
    logits = jax.jit(lambda model, window: model(window[None])[0])
    tokens = [3, 1]
    for index in range(16):
        recent = tokens[-12:]
        last = logits(model, np.pad(recent, (0, 12 - len(recent))))[len(recent) - 1]
        best, ids = jax.lax.top_k(last, 11)
        key = jax.random.fold_in(jax.random.key(5), index)
        tokens.append(int(ids[jax.random.categorical(key, best)]))

    assert len(set(tokens)) > 3
    assert generate(model, [3, 1], 16, temperature=1.0, top_k=0, seed=5) == tokens[2:]


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["modern"], indirect=True)
def test_a_sample_stops_at_the_end_of_text(trained):
    stored = open_model(trained.checkpoint)
    *prompt, end = stored.tokenizer.encode("one for\n").tolist()
    new = generate(stored.load(), prompt, 99, temperature=0, top_k=0, seed=0, stop_tokens={end})
    assert stored.tokenizer.decode(new) == " the mönch, two at a play"


def test_a_checkpoint_of_another_task_is_refused(tmp_path):
    train(offset_task({"x": np.ones(8)}), steps=1, checkpoints=tmp_path)
    with pytest.raises(InputError, match="not from lm"):
        open_model(str(tmp_path))


def test_a_job_s_id_is_not_sent_to_the_hub_but_told_where_its_checkpoint_is():
    with pytest.raises(InputError, match="`quadriga status ID` shows the path"):
        open_model("3f9c2a7be014")
