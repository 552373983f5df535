"""What `pretrained` and `export` refuse, on folders written by hand."""

import json
import re

import numpy as np
import pytest

from quadriga.corpus.tokenizers.base import Bytes
from quadriga.lm import build
from quadriga.lm.hf.settings import read_settings
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.export import export
from quadriga.lm.tools.stored import open_model
from quadriga.train.tools.check import check
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec

safetensors = pytest.importorskip("safetensors.numpy")

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_size": 4,
    "intermediate_size": 6,
    "max_position_embeddings": 16,
    "tie_word_embeddings": True,
}
MISTRAL = LLAMA | {"model_type": "mistral", "num_key_value_heads": 2}
GEMMA3 = MISTRAL | {"model_type": "gemma3_text"}
PHI3 = LLAMA | {"model_type": "phi3"}
YARN = {"rope_type": "yarn", "factor": 4}
LONGROPE = {"type": "longrope", "short_factor": [1], "long_factor": [2]}
GPT2 = {"model_type": "gpt2", "vocab_size": 9, "n_layer": 1, "n_head": 2, "n_embd": 4}
GPT2 |= {"n_positions": 8}
SHAPES = {
    "model.embed_tokens.weight": (256, 4),
    "model.norm.weight": (4,),
    "model.layers.0.input_layernorm.weight": (4,),
    "model.layers.0.post_attention_layernorm.weight": (4,),
    "model.layers.0.mlp.gate_proj.weight": (6, 4),
    "model.layers.0.mlp.up_proj.weight": (6, 4),
    "model.layers.0.mlp.down_proj.weight": (4, 6),
} | {f"model.layers.0.self_attn.{part}_proj.weight": (4, 4) for part in "qkvo"}
TENSORS = {
    name: np.arange(np.prod(shape), dtype="f4").reshape(shape) for name, shape in SHAPES.items()
}


def save(folder, changes=None):
    Bytes().save(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA))
    tensors = {name: x for name, x in (TENSORS | (changes or {})).items() if x is not None}
    safetensors.save_file(tensors, folder / "model.safetensors")
    return str(folder)


def test_both_spellings_of_rotary_settings_give_the_same_model():
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling |= {"original_max_position_embeddings": 8, "rope_type": "llama3"}
    older = read_settings(LLAMA | {"rope_theta": 5e5, "rope_scaling": scaling}, "m")
    assert older == read_settings(LLAMA | {"rope_parameters": scaling | {"rope_theta": 5e5}}, "m")
    assert (older.rope_theta, older.rope_scaling.factor) == (5e5, 8)


def test_yarn_lengthens_the_longest_context_that_a_job_may_ask_for():
    assert read_settings(LLAMA | {"rope_scaling": YARN}, "m").max_positions == 64


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (LLAMA | {"model_type": "mixtral"}, "model_type"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"attention_bias": True}, "attention_bias"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA | {"rope_scaling": {"factor": 4, "type": "dynamic"}}, "rope_scaling.rope_type"),
        (LLAMA | {"rope_scaling": {"rope_type": "dynamic", "type": "default"}}, "rope_type"),
        (LLAMA | {"sliding_window": 8}, "sliding_window"),
        (LLAMA | {"model_type": "qwen2", "hidden_act": "relu"}, "hidden_act"),
        (LLAMA | {"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        (LLAMA | {"model_type": "modern"}, "model_type"),
        (GPT2 | {"hidden_size": 8}, "hidden_size"),
        (GPT2 | {"rope_theta": 5e5}, "rope_theta"),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA | {"use_sliding_window": True}, "use_sliding_window"),
        (LLAMA | {"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor"),
        (LLAMA | {"rope_scaling": YARN | {"mscale": 0.7}}, "rope_scaling.mscale"),
        (LLAMA | {"rope_scaling": YARN | {"truncate": False}}, "rope_scaling.truncate"),
        (MISTRAL | {"layer_types": ["chunked_attention"]}, "layer_types"),
        (MISTRAL | {"layer_types": ["full_attention"] * 2}, "layer_types has 2 values for 1"),
        (MISTRAL | {"sliding_window": 0}, "sliding_window"),
        (MISTRAL | {"model_type": "smollm3", "no_rope_layer_interval": 0}, "layer_interval"),
        (MISTRAL | {"model_type": "smollm3", "mlp_bias": True}, "mlp_bias"),
        (MISTRAL | {"model_type": "olmo2", "clip_qkv": 8}, "clip_qkv"),
        (PHI3 | {"partial_rotary_factor": 0.5}, "partial_rotary_factor rotates 1 "),
        (PHI3 | {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.rope_type"),
        (PHI3 | {"rope_scaling": LONGROPE | {"long_factor": [1, 2]}}, "long_factor has 2 values"),
        (PHI3 | {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "rope_scaling.long_mscale"),
        (GEMMA3 | {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (GEMMA3 | {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3 | {"hidden_activation": "gelu"}, "hidden_activation"),
        (GEMMA3 | {"sliding_window": None}, "sliding_window"),
        (GEMMA3 | {"rope_parameters": {"rope_theta": 5e5}}, "rope_parameters"),
        (GEMMA3 | {"rope_parameters": {"sliding_attention": YARN}}, "sliding_attention.rope_type"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "gemma3", "text_config": GEMMA3 | {"attention_bias": 1}}, "attention_bias"),
        (LLAMA | {"model_type": "qwen3", "layer_types": ["sliding_attention"]}, "layer_types"),
        (LLAMA | {"never_heard_of": 3}, "never_heard_of"),
        (LLAMA | {"hidden_size": None}, "hidden_size"),
        (GPT2 | {"scale_attn_weights": False}, "scale_attn_weights"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"activation_function": "gelu"}, "activation_function"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(settings, name):
    with pytest.raises(InputError, match=rf"my-model: config\.json .*{name}"):
        read_settings(settings, "my-model")


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("model.layers.0.mlp.up_proj.bias", np.ones(6, "f4"), "unsupported tensors: "),
        ("model.norm.weight", None, "lacks tensors: "),
        ("model.norm.weight", np.ones(5, "f4"), "wrong shape: "),
        ("model.norm.weight", np.ones(4, "i1"), "not floats of 16 bits or more: "),
        ("norm.weight", np.ones(4, "f4"), "tensors under two names: "),
        ("lm_head.weight", np.ones((256, 4), "f4"), "tie_word_embeddings, but its "),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, name, tensor, fault):
    with pytest.raises(InputError, match=re.escape(fault + name)):
        open_model(save(tmp_path, {name: tensor}))


def test_a_block_of_a_stacked_weight_is_read_from_a_file_that_repeats_its_tied_head(
    tmp_path, rhyme
):
    folder = save(tmp_path, {"lm_head.weight": TENSORS["model.embed_tokens.weight"]})
    stack = build(rhyme, pretrained=folder, scan=True, layers=1).weights()["blocks/mlp/up/kernel"]
    expected = TENSORS["model.layers.0.mlp.up_proj.weight"].T[None, 1:3, 2:5]
    np.testing.assert_array_equal(stack[0:1, 1:3, 2:5], expected)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"layers": 4}, "args.layers is 4, but .* has 1. Remove args.layers"),
        ({"architecture": "gpt2"}, "args.architecture is 'gpt2', but .* has 'llama'"),
        ({"context": 17}, "args.context is 17. The model takes 16 at most"),
    ],
)
def test_an_argument_that_contradicts_the_model_is_refused(tmp_path, rhyme, args, message):
    with pytest.raises(InputError, match=message):
        build(rhyme, pretrained=save(tmp_path), **args)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "model.safetensors cannot be read"),
        ("config.json", "{", "config.json cannot be read as JSON"),
        ("tokenizer.json", None, "cannot load the tokenizer"),
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, file, content, message):
    folder = save(tmp_path)
    (tmp_path / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=message):
        open_model(folder)


def test_an_adapter_that_transformers_would_apply_is_not_ignored(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"has an adapter_config\.json"):
        open_model(save(tmp_path))


def test_check_counts_a_frozen_base_in_the_type_that_its_settings_name(tmp_path, rhyme):
    folder = save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"dtype": "bfloat16"}))
    (tmp_path / "model.safetensors").unlink()  # Nothing is downloaded for this.
    spec = parse_spec({"task": "lm", "steps": 1, "batch_size": 1, "freeze": ["embed"]})
    leaves = check(build(rhyme, pretrained=folder), spec)["parameters"]
    narrow = [leaf["name"] for leaf in leaves if leaf["dtype"] == "bfloat16"]
    assert narrow == ["embed/embedding"]


def test_an_export_never_writes_into_a_folder_that_holds_something(tmp_path):
    with pytest.raises(InputError, match="exists and is not an empty folder"):
        export(save(tmp_path), str(tmp_path), dtype="float16")
    assert safetensors.load_file(tmp_path / "model.safetensors")["model.norm.weight"].dtype == "f4"


def test_weights_too_large_for_float16_are_refused_and_leave_no_model_behind(tmp_path):
    folder = save(tmp_path / "in", {"model.norm.weight": np.full(4, 1e5, "f4")})
    with pytest.raises(InputError, match=r"model\.norm\.weight has values too large for float16"):
        export(folder, str(tmp_path / "out"), dtype="float16")
    assert not list((tmp_path / "out").iterdir())


def test_a_model_that_has_diverged_still_gets_its_loss(tmp_path, rhyme):
    result = evaluate(save(tmp_path), [rhyme], max_tokens=16)
    assert 710 < result["loss"] < result["perplexity"] == np.inf
