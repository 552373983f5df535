"""Which tokens the rows hold, and which of them are learned."""

import itertools

import numpy as np
import pytest

from quadriga.corpus.shards import writer
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokenizers.base import Bytes
from quadriga.corpus.tokens import packing
from quadriga.lm.data import open_data, open_eval_data
from quadriga.wire.errors import InputError
from tests.support.corpora import (
    END,
    all_rows,
    learned_pairs,
    prose,
    saved,
    shown,
    train_tokenizer,
    write_pairs,
    write_texts,
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_documents_are_packed_and_no_target_lies_across_an_edge(tmp_path):
    write_texts(tmp_path / "a.jsonl", ["abc", "d", "efghijk", "lm", "nop"])
    rows = open_eval_data("a.jsonl", 6, Bytes())
    assert shown(rows) == [("abcdef", "bc..fg"), ("ghijkl", "hijk.m"), ("mno___", ".op...")]
    assert all_rows(rows)["segments"].tolist() == [
        [0, 0, 0, 1, 2, 2],
        [0, 0, 0, 0, 0, 1],
        [0, 1, 1, 1, 1, 1],
    ]


@pytest.mark.parametrize("context", [1, 7, 64])
def test_each_token_is_learned_once_over_shards_even_if_it_is_the_padding_s(
    tmp_path, monkeypatch, context
):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 1500)
    library, texts = train_tokenizer("gpt2"), [prose(n % 9 + 1, n) + "." for n in range(400)]
    assert library.token_to_id(END) == 0 and END in "".join(texts)
    tokenize([write_texts(tmp_path / "a.jsonl", texts)], tmp_path / "out", saved(library, tmp_path))
    data = open_data("out", context)
    documents = ([*library.encode(text).ids, 0] for text in texts)
    expected = sorted(pair for ids in documents for pair in itertools.pairwise(ids))
    assert learned_pairs(data.train, data.eval) == expected


def test_only_answers_are_learned_and_always_after_their_whole_prompt(tmp_path, caplog):
    pairs = [
        ("ab", "C"),
        ("d", "EF"),
        ("gh", "IJ"),
        ("klmn", "OPQRS"),
        ("tuvwxyz", "A"),
        ("b", "C"),
        ("", "DE"),
        ("", "F"),
    ]
    write_pairs(tmp_path / "a.jsonl", pairs)
    rows = open_eval_data("a.jsonl", 6, Bytes())
    assert shown(rows) == [("dED___", "EFE..."), ("ghIabb", ".IJ.CC"), ("klmnOP", "...OPQ")]
    assert all_rows(rows)["segments"].tolist() == [[0, 0, 1, 2, 3, 3], [0, 0, 0, 1, 1, 2], [0] * 6]
    with pytest.raises(InputError, match="token 109 at position 12 is outside"):
        open_eval_data("a.jsonl", 6, Bytes(), vocabulary_size=109)[2]
    assert "1 evaluation records lose the end of their answer, and 1 are left out" in caplog.text


def test_an_answer_ends_with_the_end_of_text_and_no_record_is_split_for_evaluation(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 200)
    monkeypatch.setattr(packing, "WINDOW_RECORDS", 4)
    library = train_tokenizer("gpt2")
    pairs = [(prose(3, n), prose(2, -n) + ".") for n in range(1, 60)]
    tokenize([write_pairs(tmp_path / "a.jsonl", pairs)], tmp_path / "out", saved(library, tmp_path))
    expected = []
    for prompt, completion in pairs:
        answer = library.encode(completion).ids
        expected += itertools.pairwise([library.encode(prompt).ids[-1], *answer, 0])
    data = open_data("out", 64)
    assert learned_pairs(data.train, data.eval) == sorted(expected)


def test_records_that_are_sorted_by_length_fill_their_rows_and_each_is_whole_in_one(tmp_path):
    sizes = np.sort(np.random.default_rng(0).gamma(7, 7, (1000, 2)).astype(int), axis=0)
    pairs = [(f"{n}" + "p" * p, "c" * c + ".") for n, (p, c) in enumerate(sizes)]
    rows = open_eval_data(write_pairs(tmp_path / "a.jsonl", pairs), 256, Bytes())
    batch, found = all_rows(rows), []
    assert (batch["tokens"] > 0).mean() > 0.98
    for row, segments in enumerate(batch["segments"]):
        for document in np.unique(segments[batch["tokens"][row] > 0]):
            own = (segments == document) & (batch["tokens"][row] > 0)
            read, answer = (
                batch["tokens"][row, own],
                batch["targets"][row, own & batch["mask"][row]],
            )
            found.append((bytes(read.tolist()).decode(), bytes(answer.tolist()).decode()))
    assert sorted(found) == sorted((prompt + answer[:-1], answer) for prompt, answer in pairs)


def test_evaluation_past_its_bound_takes_evenly_spaced_rows(tmp_path):
    (tmp_path / "a.txt").write_text("aabbccddeeffgghhiijj.")
    rows = open_eval_data("a.txt", 2, Bytes(), eval_tokens=8)
    assert [read for read, _ in shown(rows)] == ["aa", "cc", "ff", "hh"]
