"""A family is one file, which is found without being listed anywhere."""

import sys

import numpy as np
import pytest

from quadriga.corpus.tokenizers.base import Bytes
from quadriga.lm import build, families
from quadriga.lm.hf.settings import read_settings, write_settings
from quadriga.lm.model.config import TransformerConfig
from quadriga.lm.model.transformer import leaf_shapes
from quadriga.lm.tools.export import export
from quadriga.lm.tools.stored import open_model
from tests.support.hugging_face import libraries, our_logits, their_logits, their_model

# No built-in family has this mix of features: Llama's attention, and an MLP without a gate.
ARCEE = """
from dataclasses import replace

from quadriga.lm.families import Features, llama

FAMILY = replace(
    llama.FAMILY,
    name="arcee",
    features=Features(gated_mlp=False, activation="relu2"),
    class_name="ArceeForCausalLM",
    defaults={},
    supported_values={"hidden_act": ("relu2",)},
    exported_keys=lambda _: {"hidden_act": "relu2"},
)
"""


@pytest.fixture
def arcee(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("families")
    (folder / "arcee.py").write_text(ARCEE)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    families.all_families.cache_clear()
    yield
    families.all_families.cache_clear()
    sys.modules.pop("quadriga.lm.families.arcee", None)


@pytest.mark.parametrize("family", families.all_families(), ids=lambda family: family.name)
def test_a_family_is_told_from_the_others_by_its_settings_and_by_its_config_json(family):
    config = TransformerConfig(vocabulary_size=11, **family.identity)
    assert config.family is family
    if not (family.exported_as or config.multimodal):
        assert read_settings(write_settings(config), "model") == config


def test_a_job_can_name_a_family_that_one_new_file_adds(arcee, rhyme):
    config = TransformerConfig(**build(rhyme, architecture="arcee").metadata["lm"])
    leaves = leaf_shapes(config)
    assert "blocks/0/attention/q/kernel" in leaves and "blocks/0/mlp/gate/kernel" not in leaves
    assert read_settings(write_settings(config), "model") == config


@pytest.mark.slow
def test_a_family_that_one_new_file_adds_gives_the_logits_of_transformers(arcee, tmp_path):
    torch, transformers = libraries()
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.ArceeConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(tmp_path / "in")
    Bytes().save(tmp_path / "in")
    tokens = np.random.default_rng(0).integers(0, 256, (2, 12))
    expected = their_logits(model, tokens)

    imported = open_model(str(tmp_path / "in")).load()
    np.testing.assert_allclose(our_logits(imported, tokens), expected, atol=1e-4)
    assert export(str(tmp_path / "in"), str(tmp_path / "out"))["architecture"] == "ArceeForCausalLM"
    np.testing.assert_array_equal(their_logits(their_model(tmp_path / "out"), tokens), expected)
