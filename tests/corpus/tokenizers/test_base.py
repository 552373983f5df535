import json
import sys

import pytest
import tokenizers

from quadriga.corpus.tokenizers.choice import load_tokenizer, tokenizer_from_metadata
from quadriga.wire.errors import InputError
from tests.support.corpora import END, prose, saved, train_tokenizer

TEXT = "Größe \n\t日本語 🐎\0\xad ."


@pytest.fixture(params=["char", "byte", "gpt2"])
def tokenizer(request, tmp_path):
    name = request.param
    return load_tokenizer(
        saved(train_tokenizer(name), tmp_path) if name == "gpt2" else name, [TEXT]
    )


def test_any_text_survives_a_tokenizer(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert ids.min() >= 0 and ids.max() < tokenizer.vocabulary_size


def test_a_tokenizer_comes_back_from_json_without_its_files(tokenizer, tmp_path):
    (tmp_path / "tokenizer.json").unlink(missing_ok=True)
    again = tokenizer_from_metadata(json.loads(json.dumps(tokenizer.to_metadata())) | {"lm": {}})
    assert again.encode(TEXT).tolist() == tokenizer.encode(TEXT).tolist()
    assert (again.digest, again.end_of_text) == (tokenizer.digest, tokenizer.end_of_text)


@pytest.mark.slow
def test_transformers_loads_a_saved_tokenizer(tokenizer, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer.save(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert theirs(TEXT).input_ids == tokenizer.encode(TEXT).tolist()
    assert theirs.decode(theirs(TEXT).input_ids) == TEXT
    assert theirs.eos_token_id == tokenizer.end_of_text


def test_a_saved_tokenizer_asks_for_no_token_types(tokenizer):
    settings = json.loads(tokenizer.transformers_files()["tokenizer_config.json"])
    assert "token_type_ids" not in settings["model_input_names"]


@pytest.mark.parametrize("stranger", ["A", "c", "🐎"])
def test_a_character_outside_the_vocabulary_is_refused_with_its_position(stranger):
    with pytest.raises(InputError, match=f"'{stranger}' at position 2"):
        load_tokenizer("char", ["bd"]).encode(f"db{stranger}b")


def test_saved_characters_refuse_a_stranger_too(tmp_path):
    load_tokenizer("char", ["bd"]).save(tmp_path)
    with pytest.raises(InputError, match="a character that the training text lacks"):
        load_tokenizer(str(tmp_path)).encode("dAb")


def test_bytes_that_end_inside_a_character_still_decode():
    assert load_tokenizer("byte").decode(list("aö".encode()[:2])) == "a\ufffd"


def test_a_tokenizer_s_own_truncation_padding_and_dropout_are_turned_off(tmp_path):
    library, text = train_tokenizer("gpt2"), prose(100)
    whole = library.encode(text).ids
    library.enable_truncation(8)
    library.enable_padding(length=1000)
    library.model.dropout = 0.5
    assert load_tokenizer(saved(library, tmp_path)).encode(text).tolist() == whole


@pytest.mark.parametrize(
    ("file", "settings", "token"),
    [
        ("other.json", {}, END),
        ("tokenizer_config.json", {"eos_token": "<s>"}, "<s>"),
        ("tokenizer_config.json", {"eos_token": {"__type": "AddedToken", "content": "<s>"}}, "<s>"),
        ("config.json", {"eos_token_id": [1, 0]}, "<s>"),
    ],
)
def test_the_end_of_text_comes_from_the_files_beside_a_tokenizer(tmp_path, file, settings, token):
    library = train_tokenizer("gpt2")
    saved(library, tmp_path)
    (tmp_path / file).write_text(json.dumps(settings))
    found = load_tokenizer(str(tmp_path / "tokenizer.json")).end_of_text
    assert found == library.token_to_id(token)


def test_a_tokenizer_is_the_same_once_saved_but_not_once_it_lowers_case(tmp_path):
    library = train_tokenizer("gpt2")
    original = load_tokenizer(saved(library, tmp_path / "first"))
    original.save(tmp_path / "again")
    library.normalizer = tokenizers.normalizers.Lowercase()
    assert load_tokenizer(str(tmp_path / "again")).digest == original.digest
    assert load_tokenizer(saved(library, tmp_path / "lower")).digest != original.digest


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("Bytes", "Did you mean 'byte'"),
        ("missing.json", "missing.json cannot be read"),
        (".", "tokenizer.json cannot be read"),
        ("broken.json", "broken.json is not a tokenizer"),
    ],
)
def test_a_wrong_tokenizer_is_refused_by_name(tmp_path, monkeypatch, name, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.json").write_text("{}")
    with pytest.raises(InputError, match=complaint):
        load_tokenizer(name)


def test_a_broken_file_beside_a_tokenizer_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0,}')
    with pytest.raises(InputError, match=r"its config.json is not a JSON object .*line 1"):
        load_tokenizer(saved(train_tokenizer("gpt2"), tmp_path))


def test_without_the_extra_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"^[^\n]*transformers. In your clone .* '\.\[hf\]'$"):
        load_tokenizer("openai-community/gpt2")


@pytest.mark.slow
def test_gpt2_comes_from_the_hub_by_name():
    gpt2 = load_tokenizer("openai-community/gpt2")
    assert gpt2.encode("Hello world").tolist() == [15496, 995]
    assert (gpt2.prefix, gpt2.end_of_text, gpt2.vocabulary_size) == ((), 50256, 50257)
