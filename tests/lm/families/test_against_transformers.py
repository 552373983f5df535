"""Tiny random models that `transformers` makes, of every family, on their way in and out."""

import copy
import dataclasses
import json
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

from quadriga.corpus.tokenizers.base import Bytes
from quadriga.lm import build, dpo, generate
from quadriga.lm.hf.base import identify
from quadriga.lm.hf.generation import from_scratch
from quadriga.lm.hf.settings import read_settings
from quadriga.lm.model.config import LoraConfig
from quadriga.lm.model.lora import is_adapter
from quadriga.lm.model.transformer import leaf_shapes
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.export import export
from quadriga.lm.tools.stored import StoredModel, open_model
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError
from tests.support.corpora import write_json_lines
from tests.support.hugging_face import (
    assert_five_steps_match_pytorch,
    libraries,
    our_logits,
    their_logits,
    their_loss,
    their_model,
)
from tests.support.language_models import all_rows, random_model, tiny_config
from tests.support.training.small_tasks import train

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 24))
GPT2 = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 32}
LLAMA = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 32,
    "intermediate_size": 40,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FIRST_CONTEXT = "original_max_position_embeddings"
YARN = {"type": "yarn", "factor": 4.0, FIRST_CONTEXT: 64}
LONGROPE = {"type": "longrope", "short_factor": [1.1, 1.5, 2], "long_factor": [2, 5, 9]}
SLIDING = LLAMA | {"sliding_window": 5, "pad_token_id": 259}
QWEN_SLIDING = SLIDING | {"use_sliding_window": True, "max_window_layers": 1}
PHI3 = SLIDING | {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "eos_token_id": 2}
SMOLLM3 = SLIDING | {"no_rope_layer_interval": 2, "bos_token_id": 1, "eos_token_id": 2}
GEMMA3 = SLIDING | {
    "num_hidden_layers": 3,
    "head_dim": 12,
    "query_pre_attn_scalar": 7,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
MULTIMODAL = {"text_config": GEMMA3 | {"vocab_size": 260}, "vision_config": VISION}
FAMILIES = {
    "gpt2": ("gpt2", GPT2),
    "untied gpt2": ("gpt2", GPT2 | {"tie_word_embeddings": False, "n_inner": 24}),
    "llama 3": ("llama", LLAMA | {"rope_parameters": LLAMA3_ROPE}),
    "tied llama": ("llama", LLAMA | {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
    "qwen2": ("qwen2", LLAMA),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 12}),
    "sliding qwen2 with yarn": ("qwen2", QWEN_SLIDING | {"rope_scaling": YARN}),
    "sliding qwen3 with tuned yarn": (
        "qwen3",
        QWEN_SLIDING
        | {
            "head_dim": 32,
            "rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 0.1, "attention_factor": 0.8},
        },
    ),
    "mistral": ("mistral", SLIDING),
    "ministral": ("mistral", SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}),
    "gemma3": ("gemma3_text", GEMMA3),
    "multimodal gemma3": ("gemma3", MULTIMODAL | {"mm_tokens_per_image": 4}),
    "smollm3": ("smollm3", SMOLLM3),
    "sliding smollm3": ("smollm3", SMOLLM3 | {"use_sliding_window": True}),
    "olmo2": ("olmo2", LLAMA | {"eos_token_id": 2}),
    "phi3": ("phi3", PHI3 | {FIRST_CONTEXT: 24}),
    "phi3 beyond its first context": ("phi3", PHI3 | {FIRST_CONTEXT: 23}),
}


def save_random(family, folder, dtype="float32", **options):
    torch, transformers = libraries()
    model_type, settings = FAMILIES[family]
    settings = copy.deepcopy(settings) | ({} if "text_config" in settings else {"vocab_size": 260})
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # Biases and scales too.
        torch.nn.init.normal_(parameter, std=0.4)
    model.to(getattr(torch, dtype)).save_pretrained(folder, **options)
    Bytes().save(folder)
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_bfloat16_files_give_the_same_logits_on_import_and_after_export(
    family, tmp_path, monkeypatch
):
    monkeypatch.setattr("quadriga.lm.tools.export.FILE_BYTES", 10_000)
    folder = save_random(family, tmp_path / "in", "bfloat16", max_shard_size="10KB")
    expected = their_logits(their_model(folder), TOKENS)
    np.testing.assert_allclose(our_logits(open_model(folder).load(), TOKENS), expected, atol=1e-4)

    export(folder, str(tmp_path / "out"), dtype="bfloat16")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    np.testing.assert_array_equal(their_logits(their_model(tmp_path / "out"), TOKENS), expected)
    written, original = (
        json.loads((tmp_path / f"{n}/config.json").read_text()) for n in ("out", "in")
    )
    is_text = "text_config" not in original
    assert written["architectures"] == (
        original["architectures"] if is_text else ["Gemma3ForCausalLM"]
    )
    # `transformers` saved its newest spelling, and the export has the older one.
    ours, again = (read_settings(each, "model") for each in (original, written))
    assert again == dataclasses.replace(ours, multimodal=False)


@pytest.mark.parametrize(
    ("family", "args", "keys"),
    [
        ("gpt2", {}, {}),
        ("qwen2", {"scan": True, "remat": True}, {"strategy": "fsdp", "devices": 2}),
        ("qwen3", {}, {"devices": 2, "parallelism": {"tensor": 2}}),
        (
            "gemma3",
            {"scan": True, "remat": True},
            {"devices": 4, "parallelism": {"strategy": "fsdp", "tensor": 2}},
        ),
        ("olmo2", {}, {"devices": 2, "parallelism": {"tensor": 2}}),
    ],
)
def test_fine_tuning_follows_pytorch_and_its_export_measures_alike(
    family, args, keys, rhyme, tmp_path
):
    folder, args = save_random(family, tmp_path / "in"), args | {"context": 16}
    result = assert_five_steps_match_pytorch(
        folder, rhyme, args=args, checkpoints=tmp_path / "saves", **keys
    )
    export(result.checkpoint, str(tmp_path / "out"))
    held_out = all_rows(build(rhyme, pretrained=folder, **args).eval_data)
    expected = their_loss(their_model(tmp_path / "out"), held_out).item()
    assert result.metrics["eval/loss"] == pytest.approx(expected, rel=1e-5)
    measured = evaluate(str(tmp_path / "out"), [rhyme], context=16, held_out=True)
    assert measured["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "args",
    [
        {"architecture": "gpt2", "tokenizer": "byte", "dropout": 0.1},
        {"architecture": "llama", "kv_heads": 1, "scan": True},
        {"architecture": "modern", "kv_heads": 1},
        {"architecture": "gemma3", "sliding_window": 3},
    ],
    ids=lambda args: args["architecture"],
)
def test_a_model_trained_from_scratch_is_exported_with_its_tokenizer(args, rhyme, tmp_path):
    _, transformers = libraries()
    task = build(rhyme, layers=1, heads=2, width=16, context=12, **args)
    adamw = {"name": "adamw", "learning_rate": 0.03}
    result = train(task, optimizer=adamw, ema=0.5, checkpoints=tmp_path / "saves")
    export(result.checkpoint, str(tmp_path / "last"), ema=False)
    export(result.checkpoint, str(tmp_path / "averaged"))

    stored = open_model(result.checkpoint, ema=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "last")
    tokens = np.array([tokenizer("the mönch")["input_ids"]])
    assert tokens[0].tolist() == stored.tokenizer.encode("the mönch").tolist()
    found = their_logits(their_model(tmp_path / "last"), tokens)
    np.testing.assert_allclose(found, our_logits(stored.load(), tokens), atol=1e-4)
    averaged = their_loss(their_model(tmp_path / "averaged"), all_rows(task.eval_data))
    assert averaged.item() == pytest.approx(result.metrics["eval/loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "targets", "args"),
    [
        ("qwen2", "all-linear", {"scan": True, "remat": True}),
        ("gpt2", ["c_attn", "mlp.c_proj"], {}),
        ("phi3", "all-linear", {}),
    ],
)
def test_lora_trains_as_peft_does_and_peft_loads_the_result(family, targets, args, rhyme, tmp_path):
    peft = pytest.importorskip("peft")
    base, start = save_random(family, tmp_path / "base", "bfloat16"), str(tmp_path / "start")
    settings = {"r": 3, "lora_alpha": 5, "fan_in_fan_out": family == "gpt2"}
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(their_model(base), config).eval()
    theirs.save_pretrained(start)
    keys = {"args": args | {"adapter": start, "context": 24}, "checkpoints": tmp_path / "job"}
    result = assert_five_steps_match_pytorch(base, rhyme, model=theirs, rate=1e-2, **keys)

    ours = our_logits(result.model, TOKENS)
    np.testing.assert_allclose(their_logits(theirs, TOKENS), ours, atol=1e-3)
    export(result.checkpoint, str(tmp_path / "adapter"), adapter=True)
    export(result.checkpoint, str(tmp_path / "merged"))
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(
        str(tmp_path / "adapter"), dtype="float32"
    )
    for model in (loaded, their_model(tmp_path / "merged")):
        np.testing.assert_allclose(their_logits(model, TOKENS), ours, atol=1e-4)


@pytest.mark.parametrize("family", ["mistral", "gemma3", "multimodal gemma3", "smollm3", "olmo2"])
def test_peft_loads_an_adapter_of_each_family(family, tmp_path):
    peft = pytest.importorskip("peft")
    base, folder = save_random(family, tmp_path / "base"), tmp_path / "adapter"
    stored, rng = open_model(base), np.random.default_rng(0)
    config = dataclasses.replace(stored.config, lora=LoraConfig(rank=2, alpha=3))
    shapes = {name: shape for name, shape in leaf_shapes(config).items() if is_adapter(name)}
    adapters = {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    stored = dataclasses.replace(
        stored, config=config, weights=stored.weights | adapters, base=identify(base)
    )
    with mock.patch("quadriga.lm.tools.export.open_without_base", return_value=stored):
        export("checkpoint", str(folder), adapter=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        loaded = peft.PeftModel.from_pretrained(their_model(base), folder)
    np.testing.assert_allclose(
        their_logits(loaded, TOKENS), our_logits(stored.load(), TOKENS), atol=1e-4
    )


@pytest.mark.parametrize("architecture", ["mistral", "gemma3", "smollm3", "olmo2", "phi3"])
def test_a_shape_with_its_family_s_defaults_is_the_same_model_in_transformers(
    architecture, tmp_path
):
    window = None if architecture == "olmo2" else 5
    layers = {"gemma3": 6, "smollm3": 4}.get(architecture, 1)
    config = tiny_config(
        architecture, layers=layers, vocabulary_size=260, context=24, sliding_window=window
    )
    model = random_model(config)
    stored = StoredModel(config, Bytes(), named_leaves(model, ""), from_scratch(Bytes()))
    with mock.patch("quadriga.lm.tools.export.open_without_base", return_value=stored):
        export("checkpoint", str(tmp_path))
    np.testing.assert_allclose(
        their_logits(their_model(tmp_path), TOKENS), our_logits(model, TOKENS), atol=1e-4
    )


def test_longrope_follows_the_length_of_each_packed_document(tmp_path):
    folder = save_random("phi3 beyond its first context", tmp_path)
    documents = [TOKENS[:1, :23], TOKENS[1:]]
    expected = np.hstack([their_logits(their_model(folder), each) for each in documents])
    segments = np.repeat([[0, 1]], [23, 24], axis=1)
    found = jax.jit(lambda model: model(np.hstack(documents), segments))(open_model(folder).load())
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_longrope_counts_no_padding_and_is_refused_where_a_prompt_is_shared(tmp_path):
    folder = save_random("phi3", tmp_path / "model")
    record = {"prompt": "Short", "completion": " text", "chosen": "A" * 30, "rejected": "B"}
    path = write_json_lines(tmp_path / "a.jsonl", [record])
    task = build(path, pretrained=folder, context=48, eval_data=path)
    row, model = task.train_data[0], open_model(folder).load()
    found = jax.jit(lambda model: model(row["tokens"][None], row["segments"][None]))(model)
    expected = their_logits(their_model(folder), row["tokens"][None, :9])
    np.testing.assert_allclose(found[:, :9], expected, atol=1e-4)
    with pytest.raises(InputError, match=r"longrope.*Set args\.context to 24 or less"):
        dpo.build(path, pretrained=folder, context=48)


@pytest.mark.parametrize("family", ["untied gpt2", "sliding qwen2 with yarn", "olmo2"])
def test_a_batch_of_greedy_completions_is_that_of_transformers(family, tmp_path):
    torch, _ = libraries()
    folder, prompts = save_random(family, tmp_path), [TOKENS[0, :3], TOKENS[1, :15]]
    theirs, options = their_model(folder), {"max_new_tokens": 16}
    whole = [
        theirs.generate(torch.tensor(ids[None]), do_sample=False, eos_token_id=None, **options)
        for ids in prompts
    ]
    expected = [[row[0, -16:].tolist()] for row in whole]
    found = generate(open_model(folder).load(), prompts, temperature=0, **options)
    assert found.tolist() == expected
    assert len(np.unique(expected[1])) > 1
