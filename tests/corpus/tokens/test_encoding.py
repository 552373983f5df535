"""How prompts, completions and spelled-out markers become tokens."""

import pytest

from quadriga.corpus.loading import open_corpus
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.corpus.tokens import chunks
from quadriga.lm.data import open_eval_data
from tests.support.corpora import (
    saved,
    train_tokenizer,
    write_json_lines,
    write_pairs,
    write_texts,
)
from tests.support.tokenizer_folders import spacing_tokenizer


def only_record(path, tokenizer):
    """The ids of a file's one record, and those of them that are learned."""
    shard = open_corpus([path], tokenizer, FieldNames(), hold_out=False).shards[0].load()
    row = open_eval_data(path, 64, tokenizer)[0]
    return shard.tokens.tolist(), row["targets"][row["mask"]].tolist()


@pytest.mark.parametrize("style", ["prepend", "metaspace"])
@pytest.mark.parametrize(
    ("prompt", "completion", "learned"),
    [
        ("id=", "77", "77"),
        ("id:", " yes", " yes"),
        ("id\n", "yes", "yes"),
        ("id: ", "yes", " yes"),  # One token spans the seam.
        ("id: y", "es", " yes"),
        ("", "yes", " yes"),
    ],
)
def test_a_prompt_and_its_completion_decode_to_the_joined_text(
    tmp_path, style, prompt, completion, learned
):
    library = spacing_tokenizer(style)
    path = write_pairs(tmp_path / "a.jsonl", [(prompt, completion)])
    ids, targets = only_record(path, load_tokenizer(saved(library, tmp_path)))
    assert ids == [*library.encode(prompt + completion).ids, library.token_to_id("</s>")]
    assert library.decode(ids) == prompt + completion
    assert "".join(map(library.id_to_token, targets)).replace("▁", " ") == learned + "</s>"


def test_a_prompt_keeps_the_tokens_that_it_is_asked_with_where_that_leaves_the_text(tmp_path):
    library = train_tokenizer("gpt2")
    prompt, completion = library.encode("the ").ids, library.encode("horse").ids
    assert prompt + completion != library.encode("the horse").ids
    path = write_pairs(tmp_path / "a.jsonl", [("the ", "horse")])
    found = only_record(path, load_tokenizer(saved(library, tmp_path)))
    assert found == ([*prompt, *completion, 0], [*completion, 0])


@pytest.mark.parametrize("style", ["prepend", "metaspace"])
@pytest.mark.parametrize(
    ("record", "ends"),
    [
        ({"prompt": "<s>id", "completion": "yes</s>"}, 1),
        ({"prompt": "\n<s>id", "completion": "yes</s>\n"}, 1),
        ({"prompt": "", "completion": "<s>yes</s> \n"}, 1),
        ({"text": "<s>yes</s>"}, 1),
        ({"text": "<s>yes</s>\n"}, 1),
        ({"text": "yes</s>id"}, 2),
        ({"prompt": "id</s>", "completion": "yes"}, 2),
    ],
)
def test_a_marker_that_a_text_spells_out_is_not_added_again(tmp_path, style, record, ends):
    library = spacing_tokenizer(style)
    path = write_json_lines(tmp_path / "a.jsonl", [record])
    ids, _ = only_record(path, load_tokenizer(saved(library, tmp_path)))
    assert [ids.count(library.token_to_id(marker)) for marker in ("<s>", "</s>")] == [1, ends]


def test_a_long_text_that_spells_out_its_markers_has_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 512)
    library, text = spacing_tokenizer("prepend"), "<s>" + "id yes " * 500 + "</s>\n"
    path = write_texts(tmp_path / "a.jsonl", [text])
    ids, _ = only_record(path, load_tokenizer(saved(library, tmp_path)))
    assert ids == library.encode(text, add_special_tokens=False).ids
