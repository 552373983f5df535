"""Published models, downloaded from the Hugging Face Hub."""

import numpy as np
import pytest

from quadriga.lm import generate
from quadriga.lm.tools.export import export
from quadriga.lm.tools.stored import open_model
from tests.support.hugging_face import (
    assert_five_steps_match_pytorch,
    libraries,
    our_logits,
    their_logits,
    their_model,
)

pytestmark = pytest.mark.slow

TEXT = "Four horses pulled the chariot around the track, 7 times.\n\nThe crowd in the Größe stand"


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_gives_its_logits_on_import_and_after_export(name, tmp_path):
    torch, transformers = libraries()
    stored, theirs = open_model(name), their_model(name)
    original = transformers.AutoTokenizer.from_pretrained(name)
    ids = original(TEXT)["input_ids"]
    assert stored.tokenizer.encode(TEXT).tolist() == ids
    model, expected = stored.load(), their_logits(theirs, [ids])
    np.testing.assert_allclose(our_logits(model, np.array([ids])), expected, atol=1e-3, rtol=0)
    continued = theirs.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0].tolist()
    assert ids + generate(model, [ids], max_new_tokens=8, temperature=0).tolist()[0][0] == continued

    export(name, str(tmp_path))
    np.testing.assert_allclose(their_logits(their_model(tmp_path), [ids]), expected, atol=1e-3)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(TEXT)["input_ids"] == ids
    assert exported.eos_token_id == original.eos_token_id
    assert exported.chat_template == original.chat_template
    assert exported.special_tokens_map == original.special_tokens_map
    for kind in (transformers.AutoConfig, transformers.GenerationConfig):
        found, published = (kind.from_pretrained(place) for place in (tmp_path, name))
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            assert getattr(found, key) == getattr(published, key)


def test_five_steps_of_fine_tuning_follow_pytorch(rhyme):
    assert_five_steps_match_pytorch("distilbert/distilgpt2", rhyme, args={"context": 16})
