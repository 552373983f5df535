"""A tokenizer's folder gives the tokens that `transformers` makes of it, or a refusal."""

import json
import sys

import pytest
import tokenizers

from quadriga.corpus.loading import open_corpus
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokenizers.auto import check_read_back
from quadriga.corpus.tokenizers.choice import load_tokenizer, tokenizer_from_metadata
from quadriga.wire.errors import InputError
from tests.support.corpora import END, documents_in, prose, train_tokenizer, write_texts
from tests.support.files import write_files
from tests.support.tokenizer_folders import spacing_tokenizer, with_companions

TEXT = f"the id= 77<new> yes</s>yes  1234 {END} Größe\n horse"
NEW = {"content": "<new>", "special": True, "normalized": False}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
FOLDERS = {
    "no end token": ("gpt2", {"tokenizer_config": {}, "config": {"eos_token_id": 1}}),
    "an added token": (
        "gpt2",
        {"tokenizer_config": {"added_tokens_decoder": {"330": NEW}, "eos_token": "<new>"}},
    ),
    "added_tokens.json": ("gpt2", {"tokenizer_config": GPT2, "added_tokens": {"<new>": 330}}),
    "special_tokens_map.json": ("gpt2", {"special_tokens_map": {"eos_token": "<s>"}}),
    "a prefix space": ("gpt2", {"tokenizer_config": GPT2 | {"add_prefix_space": True}}),
    "split special tokens": ("gpt2", {"tokenizer_config": GPT2 | {"split_special_tokens": True}}),
    "the model's type": ("gpt2", {"config": {"model_type": "qwen2"}}),
    "a class's own rules": (
        "prepend",
        {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "legacy": False}},
    ),
    "add_bos_token": (
        "prepend",
        {"tokenizer_config": {"add_bos_token": False, "eos_token": "</s>"}},
    ),
    "vocab.json": (
        "gpt2",
        {"tokenizer_config": GPT2 | {"add_bos_token": True, "bos_token": "<s>"}},
    ),
}


def auto(location):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(location)


def assert_gives_the_same(ours, theirs):
    assert ours.encode(TEXT).tolist() == theirs(TEXT, add_special_tokens=False).input_ids
    opened = [*ours.prefix, *ours.encode(TEXT)]
    assert opened == theirs(TEXT).input_ids[: len(opened)]
    assert (ours.end_of_text, ours.vocabulary_size) == (theirs.eos_token_id, len(theirs))


@pytest.mark.parametrize("case", FOLDERS)
def test_a_folder_gives_their_tokens_also_once_recorded_and_exported(tmp_path, monkeypatch, case):
    style, files = FOLDERS[case]
    library = train_tokenizer(style) if style == "gpt2" else spacing_tokenizer(style)
    library.enable_truncation(4)
    library.enable_padding(length=99, pad_token=library.id_to_token(0))
    folder = with_companions(library, tmp_path / "in", **files)
    if case == "vocab.json":
        library.model.save(folder)
        (tmp_path / "in/tokenizer.json").unlink()
    ours, theirs = load_tokenizer(folder), auto(folder)
    assert_gives_the_same(ours, theirs)
    ours.save(tmp_path / "out")
    assert_gives_the_same(ours, auto(tmp_path / "out"))

    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_gives_the_same(
        tokenizer_from_metadata(json.loads(json.dumps(ours.to_metadata()))), theirs
    )


def test_a_tokenizer_json_under_another_name_has_the_companions_beside_it(tmp_path):
    folder = with_companions(train_tokenizer("gpt2"), tmp_path, **FOLDERS["an added token"][1])
    theirs = auto(folder)
    renamed = (tmp_path / "tokenizer.json").rename(tmp_path / "mine.json")
    assert_gives_the_same(load_tokenizer(str(renamed)), theirs)


def test_a_tokenizer_without_an_unknown_token_or_a_space_is_taken(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"A": 0, "C": 1, "G": 2, "T": 3}))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    ours = load_tokenizer(with_companions(library, tmp_path, tokenizer_config={}))
    assert ours.encode("GATC").tolist() == [2, 0, 3, 1]


def test_shards_do_not_pass_for_those_of_a_folder_that_splits_text_otherwise(tmp_path):
    texts, shards = [write_texts(tmp_path / "a.jsonl", ["horse"])], tmp_path / "out"
    plain, spaced = (
        with_companions(train_tokenizer("gpt2"), tmp_path / name, tokenizer_config=GPT2 | settings)
        for name, settings in {"plain": {}, "spaced": {"add_prefix_space": True}}.items()
    )
    tokenize(texts, shards, plain)
    assert tokenize(texts, shards, plain)["reused_tokens"]
    with pytest.raises(InputError, match=r"splits text in another way\. Add --overwrite"):
        tokenize(texts, shards, spaced)
    with pytest.raises(InputError, match="the model's is another"):
        open_corpus([str(shards)], spaced, FieldNames(), hold_out=False)


def test_every_chat_template_is_saved(tmp_path):
    folder = with_companions(spacing_tokenizer(), tmp_path / "in", tokenizer_config={})
    templates = {"chat_template.jinja": "plain", "additional_chat_templates/tools.jinja": "tools"}
    write_files(tmp_path / "in", templates)
    load_tokenizer(folder).save(tmp_path / "out")
    assert auto(tmp_path / "out").chat_template == {"default": "plain", "tools": "tools"}


def test_a_tokenizer_recorded_by_0_1_0_is_saved_with_the_tokens_that_it_trained_with(tmp_path):
    library = train_tokenizer("gpt2")
    settings = {"added_tokens_decoder": {"330": NEW}, "pad_token": "<pad>", "eos_token": END}
    settings |= {"additional_special_tokens": ["<s>", "<tool>"], "split_special_tokens": True}
    files = {"tokenizer.json": library.to_str(), "tokenizer_config.json": json.dumps(settings)}
    recorded = tokenizer_from_metadata({"tokenizer": {"name": "old", "files": files}})
    assert recorded.encode(TEXT).tolist() == library.encode(TEXT).ids
    recorded.save(tmp_path)
    assert_gives_the_same(recorded, auto(tmp_path))
    assert load_tokenizer(str(tmp_path)).digest == recorded.digest


def test_a_saved_tokenizer_that_the_model_s_type_would_override_is_refused(tmp_path):
    tokenizer = load_tokenizer(with_companions(spacing_tokenizer(), tmp_path / "in"))
    tokenizer.save(tmp_path / "out")
    (tmp_path / "out/config.json").write_text(json.dumps({"model_type": "qwen2"}))
    with pytest.raises(InputError, match="as a Qwen2Tokenizer, which gives other tokens"):
        check_read_back(tokenizer, tmp_path / "out")


def test_a_folder_s_own_code_is_never_run(tmp_path):
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    folder = with_companions(spacing_tokenizer(), tmp_path, tokenizer_config=settings)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="needs code of its own, which Quadriga never runs"):
        load_tokenizer(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"}, "depend on Python code"),
        ("config.json", {"model_type": "gpt2"}, "has no tokenizer.json, nor other files"),
    ],
)
def test_a_folder_without_a_tokenizer_to_carry_is_refused(tmp_path, file, content, complaint):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=complaint):
        load_tokenizer(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "google-bert/bert-base-uncased"],
)
def test_published_tokenizers_give_their_tokens(tmp_path, name):
    theirs, texts = auto(name), [prose(50, seed) + "." for seed in range(20)]
    tokenize([write_texts(tmp_path / "a.jsonl", texts)], tmp_path / "out", name)
    opening = [theirs.cls_token_id] if "bert" in name else []
    end = [] if theirs.eos_token_id is None else [theirs.eos_token_id]
    expected = theirs(texts, add_special_tokens=False).input_ids
    assert documents_in(tmp_path / "out") == [opening + ids + end for ids in expected]
