"""What an export keeps of a fine-tuned model, and which checkpoints are no `lm` model."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from quadriga.lm import build, generate
from quadriga.lm.model.transformer import leaf_shapes
from quadriga.lm.tools import sample
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.export import export
from quadriga.lm.tools.stored import checked_weights, open_model
from quadriga.train import load_params
from quadriga.wire.errors import InputError
from tests.support.corpora import write_texts
from tests.support.language_models import tiny_config
from tests.support.model_folders import CHAT_TEMPLATE, GENERATION, TOKEN_IDS, save_llama
from tests.support.training.small_tasks import train


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("data") / "a.jsonl", ["id= 77 yes"] * 40)


@pytest.fixture(scope="module")
def tuned(texts, tmp_path_factory):
    """A checkpoint with averaged weights, whose model's folder is gone."""
    folder = tmp_path_factory.mktemp("tuned")
    task = build(texts, pretrained=save_llama(folder / "model"), dropout=0.1)
    result = train(task, ema=0.5, diagnostics_every=0, checkpoints=folder / "saves")
    (folder / "model").rename(folder / "gone")
    return result.checkpoint


def test_the_generation_settings_token_ids_and_chat_template_survive(tuned, tmp_path):
    export(tuned, str(tmp_path))
    assert read(tmp_path / "generation_config.json") == GENERATION
    assert read(tmp_path / "config.json").items() >= TOKEN_IDS.items()
    assert (tmp_path / "chat_template.jinja").read_text() == CHAT_TEMPLATE


@pytest.mark.parametrize(("ema", "is_averaged"), [(None, True), (False, False)])
def test_an_export_has_the_weights_that_the_job_evaluated(tuned, tmp_path, ema, is_averaged):
    assert export(tuned, str(tmp_path), ema)["ema"] is is_averaged
    found = safetensors.numpy.load_file(tmp_path / "model.safetensors")["model.norm.weight"]
    for averaged in (True, False):
        stored = load_params(tuned, averaged)["final_norm"]["scale"]
        assert np.array_equal(found, stored) == (averaged == is_averaged)


@pytest.mark.slow
def test_the_folder_of_a_job_that_stopped_early_exports_its_best(texts, tmp_path):
    task = build(texts, pretrained=save_llama(tmp_path / "model"))
    stopping = {"mode": "max", "patience": 1}  # The loss falls, so the first is the best.
    result = train(task, eval_every=1, early_stopping=stopping, checkpoints=tmp_path / "saves")
    export(str(tmp_path / "saves"), str(tmp_path / "out"))
    found = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")["model.norm.weight"]
    for path, is_best in ((result.best_checkpoint, True), (result.checkpoint, False)):
        assert np.array_equal(found, load_params(path)["final_norm"]["scale"]) == is_best


def test_a_sample_stops_at_any_of_the_stop_tokens(tmp_path):
    never = save_llama(tmp_path / "never", generation_config={"eos_token_id": 2})
    stored = open_model(never)
    draw = functools.partial(generate, stored.load(), temperature=9, stop_tokens=[2])
    new = sample.continuation(draw, [1], 4, context=8, seed=0)
    assert len(new) > 1 and new[1] != new[0]
    stops = save_llama(tmp_path / "stops", generation_config={"eos_token_id": [2, new[1]]})
    text = sample.sample(stops, "", 4, temperature=9, top_k=0, seed=0)
    assert "<s>" + text == stored.tokenizer.decode([1, new[0]])


def test_a_model_also_stops_at_the_end_token_that_it_was_tuned_with(texts, tmp_path):
    folder = save_llama(tmp_path, generation_config={"eos_token_id": 3, "top_k": 5})
    recorded = build(texts, pretrained=folder).metadata["generation"]
    assert recorded["generation_config"] == {"eos_token_id": [3, 2], "top_k": 5}


def test_naming_the_model_s_own_tokenizer_keeps_a_stop_token_that_is_ordinary_text(texts, tmp_path):
    published = GENERATION | {"eos_token_id": [2, 13]}
    folder = save_llama(tmp_path, generation_config=published)
    recorded = build(texts, folder, pretrained=folder).metadata["generation"]
    assert recorded == {"config": TOKEN_IDS, "generation_config": published}


def test_the_published_ids_do_not_carry_over_to_another_tokenizer(texts, tmp_path):
    recorded = build(texts, "char", pretrained=save_llama(tmp_path)).metadata["generation"]
    none = {"bos_token_id": None, "eos_token_id": None}
    assert recorded["config"] == none
    assert recorded["generation_config"] == none | {"do_sample": True, "temperature": 0.6}


@pytest.mark.slow
def test_a_checkpoint_with_an_extra_leaf_is_refused_by_every_command(rhyme, tmp_path):
    task = build(rhyme, layers=1, heads=1, width=4, context=4)

    def with_adapter(rng):
        model = task.init(rng)
        model.adapter = nnx.Param(np.ones(4, np.float32))
        return model

    changed = dataclasses.replace(
        task,
        init=with_adapter,
        eval_data=None,
        loss=lambda model, tokens: (model.adapter[...] * tokens).mean(),
    )
    path = train(changed, steps=1, diagnostics_every=0, checkpoints=tmp_path / "saves").checkpoint
    for command in (
        lambda: evaluate(path, [rhyme]),
        lambda: export(path, str(tmp_path / "out")),
        lambda: sample.sample(path, "one", 1, 0, 0, 0),
    ):
        with pytest.raises(InputError, match=r"it has extra leaves adapter\."):
            command()


@pytest.mark.parametrize("scan", [False, True])
def test_missing_and_misshapen_leaves_are_named(scan):
    config = tiny_config("llama", scan=scan)
    weights = {name: np.zeros(shape) for name, shape in leaf_shapes(config).items()}
    del weights["head/kernel"]
    weights["final_norm/scale"] = np.zeros(3)
    with pytest.raises(InputError, match=r"lacks the leaves head/kernel, .* for final_norm/scale"):
        checked_weights(weights, config, "saves")


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"tokenizer": "byte"}, "another tokenizer: id 0 was '<unk>'"),
        pytest.param({"heads": 2}, "args.heads 1, and this job has 2", marks=pytest.mark.slow),
    ],
)
def test_no_job_starts_from_weights_that_mean_something_else(
    tuned, texts, tmp_path, args, complaint
):
    same = {"architecture": "llama", "layers": 1, "heads": 1, "width": 4, "mlp_width": 4}
    task = build(texts, **same | {"tokenizer": save_llama(tmp_path), "context": 8} | args)
    with pytest.raises(InputError, match=f"init_from.*{complaint}"):
        train(task, init_from=tuned)
