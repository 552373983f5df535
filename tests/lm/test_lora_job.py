"""A LoRA job's life: its small checkpoints, its base, and its way out and in again."""

import dataclasses
import hashlib
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from quadriga.corpus.tokenizers.choice import tokenizer_from_metadata
from quadriga.lm import build, generate
from quadriga.lm.hf.base import Base, identify
from quadriga.lm.model.lora import is_adapter
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.export import _base_to_name, export
from quadriga.lm.tools.sample import sample
from quadriga.lm.tools.stored import open_model
from quadriga.train import load_model
from quadriga.train.checkpoints.loading import find_checkpoint, open_weights
from quadriga.train.checkpoints.reading import Contents, read_whole
from quadriga.train.core.tree_paths import named_leaves
from quadriga.wire.errors import InputError
from tests.support.hugging_face import our_logits
from tests.support.lora_base import LLAMA, save_base
from tests.support.training import reference
from tests.support.training.small_tasks import column, train, trainer_for
from tests.support.waiting import wait_until

safetensors = pytest.importorskip("safetensors.numpy")

LORA = {"rank": 2, "alpha": 6, "targets": ["q_proj", "down_proj"]}
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 8))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def trained(base, rhyme, tmp_path_factory):
    task = dataclasses.replace(build(rhyme, pretrained=base, lora=LORA), eval_data=None)
    return train(task, checkpoints=tmp_path_factory.mktemp("job"))


@pytest.fixture
def adapter(trained, tmp_path):
    export(trained.checkpoint, str(tmp_path / "adapter"), adapter=True)
    return tmp_path / "adapter"


def change(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def test_a_checkpoint_holds_only_adapters_and_still_gives_the_model(trained, base, rhyme):
    leaves = named_leaves(trained.model, "")
    assert open_weights(trained.checkpoint).keys() == set(filter(is_adapter, leaves))
    assert np.any(leaves["blocks/0/mlp/down/lora/b"])
    task = build(rhyme, pretrained=base, lora=LORA)
    for model in (load_model(trained.checkpoint, task), open_model(trained.checkpoint).load()):
        np.testing.assert_equal(jax.device_get(named_leaves(model, "")), jax.device_get(leaves))
        for own in (leaves, named_leaves(model, "")):
            types = {(is_adapter(name), leaf.dtype.name) for name, leaf in own.items()}
            assert types == {(True, "float32"), (False, "bfloat16")}


@pytest.mark.slow
def test_on_eval_gets_the_base_as_it_is_stored_and_samples_from_it(base, rhyme):
    def on_eval(model):
        leaves = named_leaves(model, "").items()
        types = {(is_adapter(name), leaf.dtype.name) for name, leaf in leaves}
        assert types == {(True, "float32"), (False, "bfloat16")}
        token = generate(model, TOKENS[:1, :4], max_new_tokens=1, temperature=0).tokens.item()
        return {"is_likeliest": token == our_logits(model, TOKENS)[0, 3].argmax()}

    task = build(rhyme, pretrained=base, lora=LORA)
    result = train(dataclasses.replace(task, eval_data=None, on_eval=on_eval), ema=0.5)
    assert result.metrics["eval/is_likeliest"] == 1


def test_the_merged_export_gives_the_logits_of_the_adapted_model(trained, base, tmp_path):
    export(trained.checkpoint, str(tmp_path))
    merged, plain = (our_logits(open_model(str(at)).load(), TOKENS) for at in (tmp_path, base))
    np.testing.assert_allclose(merged, our_logits(trained.model, TOKENS), atol=1e-5)
    assert np.abs(merged - plain).max() > 1e-3


def test_a_job_starts_from_an_exported_adapter_and_finds_its_base(trained, adapter, rhyme):
    weights = build(rhyme, adapter=adapter).weights()
    expected = jax.device_get(named_leaves(trained.model, ""))
    np.testing.assert_equal({name: read_whole(x) for name, x in weights.items()}, expected)
    with pytest.raises(InputError, match=r"args\.lora differs from"):
        build(rhyme, adapter=adapter, lora=LORA | {"alpha": 1})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("use_rslora", True),
        ("bias", "all"),
        ("modules_to_save", ["lm_head"]),
        ("alpha_pattern", {"q_proj": 4}),
        ("layers_to_transform", 0),
        ("init_lora_weights", "pissa"),
        ("revision", "abc"),
        ("lora_alpha", None),
        ("r", None),
        ("target_modules", ["q_proj"]),
        ("target_modules", ["q_proj", "down_proj", "v_proj"]),
        ("target_modules", "q_proj|down_proj"),
        ("target_modules", "("),
        ("exclude_modules", ["mlp.down_proj"]),
    ],
)
def test_an_unsupported_option_of_peft_is_refused_by_name(adapter, rhyme, key, value):
    change(adapter / "adapter_config.json", **{key: value})
    with pytest.raises(InputError, match=f" {key} "):
        build(rhyme, adapter=adapter)


def test_targets_may_be_a_pattern_and_args_lora_may_repeat_a_part(adapter, rhyme):
    selection = {"target_modules": r".*\.(q|v|down)_proj", "exclude_modules": ["v_proj"]}
    change(adapter / "adapter_config.json", **selection)
    assert build(rhyme, adapter=adapter, lora={"rank": 2}).metadata["lm"]["lora"]["alpha"] == 6


def test_an_adapter_is_exported_with_a_tokenizer_that_is_preferred_to_the_bases(adapter, rhyme):
    change(adapter / "tokenizer_config.json", eos_token="~")
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    tokenizer = tokenizer_from_metadata(build(rhyme, adapter=adapter).metadata)
    assert tokenizer.end_of_text == ord("~")
    assert "{{ messages }}" in "".join(tokenizer.transformers_files().values())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).unlink()
    assert tokenizer_from_metadata(build(rhyme, adapter=adapter).metadata).end_of_text is None


def test_mistakes_in_naming_things_get_their_own_advice(adapter, base, rhyme):
    with pytest.raises(InputError, match=r"folder that holds adapter_config\.json"):
        build(rhyme, adapter=adapter / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"Write a list: \[q_proj, v_proj\]"):
        build(rhyme, pretrained=base, lora={"targets": "q_proj,v_proj"})
    change(adapter / "adapter_config.json", base_model_name_or_path=str(adapter / "gone"))
    with pytest.raises(InputError, match=r"gone as its base.*Set args\.pretrained[^.]*\.$"):
        build(rhyme, adapter=adapter)


def test_an_exported_adapter_names_a_base_that_is_found_from_anywhere(
    trained, base, tmp_path, monkeypatch, caplog
):
    export(trained.checkpoint, str(tmp_path), adapter=True, base="someone/model")
    described = json.loads((tmp_path / "adapter_config.json").read_text())
    assert described["base_model_name_or_path"] == "someone/model"

    relative = Base(Path(base).name, identify(base).fingerprint, None)
    monkeypatch.chdir(Path(base).parent)
    assert _base_to_name(relative, None).name == base
    monkeypatch.chdir(tmp_path)
    other = save_base(tmp_path / relative.name, seed=1)
    assert _base_to_name(relative, None) == relative
    assert "--base" in caplog.text
    with pytest.raises(InputError, match="another base model"):
        _base_to_name(relative, other)


def test_an_adapter_of_the_output_layer_is_not_dropped_silently(adapter, rhyme):
    file, extra = adapter / "adapter_model.safetensors", "base_model.model.lm_head.lora_A.weight"
    safetensors.save_file(safetensors.load_file(file) | {extra: np.ones((2, 8), "f4")}, file)
    with pytest.raises(InputError, match=f"unsupported tensors: {extra}"):
        build(rhyme, adapter=adapter).weights()


def test_a_base_may_move_but_not_change(trained, base, rhyme, tmp_path):
    metadata = find_checkpoint(trained.checkpoint)[1].metadata
    moved = str(shutil.copytree(base, tmp_path / "moved"))
    build(rhyme, pretrained=moved, lora=LORA).check_metadata(metadata)
    open_model(trained.checkpoint, base=moved)

    Path(moved, "config.json").write_text(json.dumps(LLAMA | {"rope_theta": 5}))
    for other in (moved, save_base(tmp_path / "other", seed=1)):
        with pytest.raises(InputError, match="another base model"):
            build(rhyme, pretrained=other, lora=LORA).check_metadata(metadata)
        with pytest.raises(InputError, match=r"another base model.*--base"):
            export(trained.checkpoint, str(tmp_path / "out"), base=other)


def test_a_base_in_a_folder_is_read_for_its_digest_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("quadriga.lm.hf.base._WORTH_REMEMBERING_BYTES", 0)
    first = identify(folder := save_base(tmp_path / "base"))
    assert not (tmp_path / "cache").exists()  # The file is too new.
    monkeypatch.setattr("quadriga.lm.hf.base._SETTLED_SECONDS", 0)
    identify(folder)
    with monkeypatch.context() as unread:
        unread.delattr(hashlib, "file_digest")
        assert identify(folder) == first

    file = Path(folder, "model.safetensors")
    before, changed = file.stat(), file.read_bytes()[:-2] + bytes(2)

    def is_rewritten():
        file.write_bytes(changed)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        return file.stat().st_ctime_ns != before.st_ctime_ns

    wait_until(is_rewritten, "the clock's next tick")
    assert identify(folder) != first


def test_a_model_in_the_cache_of_the_hub_is_the_same_base_as_its_copy(base, tmp_path, monkeypatch):
    snapshot, blobs = shutil.copytree(base, tmp_path / "snapshots/c0ffee"), tmp_path / "blobs"
    weights = snapshot / "model.safetensors"
    blobs.mkdir()
    weights.symlink_to(weights.rename(blobs / hashlib.sha256(weights.read_bytes()).hexdigest()))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: snapshot / name)
    found = identify("someone/model")
    assert (found.fingerprint, found.revision) == (identify(base).fingerprint, "c0ffee")


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (LORA | {"alpha": 3}, "args.lora.alpha 6"),
        (LORA | {"targets": ["q_proj"]}, r"args.lora.targets \[q_proj, down_proj\]"),
        (None, "only LoRA adapters"),
    ],
)
def test_a_job_with_other_adapters_cannot_go_on(trained, base, rhyme, lora, message):
    with pytest.raises(InputError, match=message):
        load_model(trained.checkpoint, build(rhyme, pretrained=base, lora=lora))


def test_lora_needs_a_pretrained_model(rhyme):
    with pytest.raises(InputError, match=r"args\.lora needs args\.pretrained"):
        build(rhyme, lora={})


@pytest.mark.slow
def test_a_job_resumes_sharded_and_its_checkpoint_is_sampled_and_evaluated(base, rhyme, tmp_path):
    task = build(rhyme, pretrained=base, lora={"rank": 2}, scan=True, remat=True)
    keys = {"microbatch_size": 2, "checkpoints": tmp_path / "job"}
    sharded = {"devices": 4, "parallelism": {"strategy": "fsdp", "tensor": 2}}
    train(task, steps=2, **keys)
    resumed, whole = train(task, **keys, **sharded), train(task, microbatch_size=2)
    assert column(resumed, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)
    reference.assert_params_match(resumed.model, whole.model, 1e-4)

    trainer = trainer_for(task, jax.devices()[:4], parallelism=sharded["parallelism"])
    saved = Contents(*find_checkpoint(resumed.checkpoint)).state()
    trainer.load({**saved, "model": {**task.weights(), **saved["model"]}}, "the checkpoint")
    kernel = trainer.state.model["blocks/mlp/up/kernel"]
    assert (kernel.dtype, kernel.addressable_data(0).size) == (jnp.bfloat16, kernel.size // 4)

    found = evaluate(resumed.checkpoint, [rhyme], held_out=True)
    assert found["loss"] == pytest.approx(resumed.metrics["eval/loss"], rel=1e-4)
    export(resumed.checkpoint, merged := str(tmp_path / "merged"))
    assert sample(resumed.checkpoint, "one", 5, 0, 0, 0) == sample(merged, "one", 5, 0, 0, 0)
