import dataclasses
import gzip
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from quadriga.corpus import loading
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.shards import output
from quadriga.corpus.shards.format import (
    INDEX_FILE,
    ShardEntry,
    ShardIndex,
    column_paths,
    columns_for,
)
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE, load_tokenizer
from quadriga.lm import build
from quadriga.lm.data import open_data, open_eval_data
from quadriga.train import Task
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import open_source
from quadriga.wire.errors import InputError
from tests.support.corpora import (
    all_rows,
    learned_pairs,
    prose,
    write_bin,
    write_json_lines,
    write_pairs,
    write_texts,
)
from tests.support.files import write_files


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_last_tenth_of_a_text_is_held_out_and_real_zeros_count_unlike_the_padding(tmp_path):
    tokens = np.arange(100) % 7
    (tmp_path / "a.txt").write_text("".join(map(str, tokens)))
    data = open_data("a.txt", 8)
    for source, part in ((data.train, tokens[:90]), (data.eval, tokens[90:])):
        rows, padding = all_rows(source), [0] * (-(len(part) - 1) % 8)
        assert {name: column.ravel().tolist() for name, column in rows.items()} == {
            "tokens": [*part[:-1], *padding],
            "targets": [*part[1:], *padding],
            "mask": [True] * (len(part) - 1) + padding,
        }


@pytest.mark.parametrize("name", ["a.txt", "b.jsonl", "c.jsonl"])
def test_shards_give_the_rows_and_fingerprint_of_their_files_wherever_they_lie(tmp_path, name):
    (tmp_path / "a.txt").write_text(prose(500))
    write_texts(tmp_path / "b.jsonl", [prose(9, n) for n in range(50)])
    write_pairs(tmp_path / "c.jsonl", [(prose(2, n), prose(3, n)) for n in range(50)])
    tokenize([name], tmp_path / "out", "char")
    shutil.copytree("out", "moved", copy_function=shutil.copyfile)
    direct, moved = open_data(name, 32), open_data(tmp_path / "moved", 32)
    np.testing.assert_equal(all_rows(moved.train), all_rows(direct.train))
    np.testing.assert_equal(all_rows(moved.eval), all_rows(direct.eval))
    assert moved.corpus.fingerprint == direct.corpus.fingerprint


def test_rows_of_text_and_of_records_are_read_without_the_checks_that_users_code_needs(tmp_path):
    (tmp_path / "a.txt").write_text(prose(50))
    write_pairs(tmp_path / "b.jsonl", [(prose(2, n), prose(3, n)) for n in range(20)])
    for name in ("a.txt", "b.jsonl"):
        task = Task(lambda rng: 0, lambda batch: 0, open_data(name, 32).train)
        assert not open_source(task, "train_data").runs_user_code


def test_the_fingerprint_changes_with_a_token_an_edge_or_the_vocabulary(tmp_path):
    versions = [["abab", "ab"], ["abba", "ab"], ["ab", "abab"], ["acac", "ac"]]
    paths = (write_texts(tmp_path / "a.jsonl", texts * 9) for texts in versions)
    assert len({open_data(path, 4).corpus.fingerprint for path in paths}) == len(versions)


def test_with_eval_data_all_of_the_text_trains_and_both_have_the_same_fields(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 50)
    write_texts(tmp_path / "b.jsonl", ["az", "zb"])
    data = open_data("a.txt", 4, eval_data="b.jsonl")
    assert len(learned_pairs(data.train)) == 99
    assert learned_pairs(data.eval) == [(0, 2), (2, 1)]
    assert data.train[0].keys() == data.eval[0].keys()


def test_a_field_is_not_chosen_in_vain_without_a_word(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl.txt", [{"body": "abc"}] * 9)
    with pytest.raises(InputError, match=r"a.jsonl.txt is plain text, which has no fields"):
        tokenize([path], tmp_path / "out", "byte", FieldNames("body"))
    with pytest.raises(InputError, match="is plain text"):
        open_data(path, 4, text_field="body")
    records = write_json_lines(tmp_path / "b.jsonl", [{"body": "abc"}] * 9)
    assert open_data(path, 4, eval_data=records, text_field="body").eval
    assert open_data(records, 4, eval_data=path, text_field="body").eval


def test_with_eval_data_all_of_the_shards_train_and_none_is_then_called_held_out(tmp_path):
    write_files(tmp_path, {"a.txt": "ab" * 50, "b.txt": "abba"})
    assert tokenize(["a.txt"], tmp_path / "out", "char")["eval_tokens"] == 10
    data = open_data("out", 4, eval_data="b.txt")
    assert len(learned_pairs(data.train)) == 99
    assert data.corpus.fingerprint == open_data("a.txt", 4, eval_data="b.txt").corpus.fingerprint
    with pytest.raises(InputError, match="trained on all of out"):
        open_eval_data(
            "out", 4, data.corpus.tokenizer, held_out=True, trained_on=data.corpus.fingerprint
        )


def test_a_job_s_log_counts_the_records_that_are_left_out(tmp_path, caplog):
    write_files(tmp_path, {"a.csv": "id,text\n1,abab\n2,\n3, \nid,text\n4,baba\n"})
    open_data("a.csv", 2)
    assert "a.csv: left out 2 blank records and 1 repeated headers." in caplog.text


def test_shards_of_another_tokenizer_are_refused_but_can_share_one(tmp_path):
    write_files(tmp_path, {"a.txt": "abc" * 30, "b.txt": "bc" * 30, "c.txt": "bcd"})
    tokenize(["a.txt"], tmp_path / "a", "char")
    tokenize(["b.txt"], tmp_path / "b", "char")
    with pytest.raises(InputError, match=r"a was made by the tokenizer char .* another, byte"):
        open_data("a", 4, "byte")
    with pytest.raises(InputError, match="b was made by the tokenizer char"):
        open_data("a", 4, eval_data="b")
    with pytest.raises(InputError, match=r"c.txt, line 1 or after: 'd' at position 2"):
        open_data("a", 4, eval_data="c.txt")
    tokenize(["b.txt"], tmp_path / "b", "a", overwrite=True)
    assert set(learned_pairs(open_data("a", 4, "char", eval_data="b").eval)) == {(1, 2), (2, 1)}


def test_a_token_outside_the_vocabulary_is_refused_with_its_position(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 21 + "z" + "a" * 30)
    tokenize(["a.txt"], tmp_path / "out", "byte")
    with pytest.raises(InputError, match=r"00000.tokens: token 122 at position 21 is outside"):
        open_data("out", 8, vocabulary_size=122).train[2]
    write_bin("train.bin", [1] * 40 + [256])
    with pytest.raises(InputError, match=r"train.bin: token 256 at position 40 is outside"):
        open_data("train.bin", 8, "byte")


def test_a_trillion_tokens_are_shuffled_and_read_in_little_memory_and_few_files(tmp_path):
    size, count, context = 2**30, 1000, 1024
    entry = ShardEntry(size, starts=2, held_out_from=size - 2**24)
    entries = tuple(dataclasses.replace(entry, digest=str(number)) for number in range(count))
    output.write_json(tmp_path / INDEX_FILE, ShardIndex(1, "documents", "uint16", 0, entries))
    output.write_json(tmp_path / TOKENIZER_FILE, load_tokenizer("byte").to_metadata())
    for number in range(count):
        tokens, starts, _ = column_paths(tmp_path, number, columns_for("documents", "uint16"))
        np.array([0, size - 2**24 - 3], "<i8").tofile(starts)
        with tokens.open("wb") as sparse:
            sparse.seek(2 * (size - 2**24 - 2))
            sparse.write(np.array([number % 256], "<u2").tobytes())
            sparse.truncate(2 * size)

    def reader(rows):
        return DataLoader(
            open_source(Task(lambda rng: 0, lambda batch: 0, rows), "train_data"),
            7,
            Microbatching(64, 4, 1),
            train=True,
        )

    open_files = psutil.Process().num_fds()
    tracemalloc.start()
    try:
        data = open_data(tmp_path, context)
        steps = [1, 4_000_000, 10**9]
        batches = [reader(data.train).microbatch(step, 3, None) for step in steps]
        assert tracemalloc.get_traced_memory()[1] < 16_000_000
    finally:
        tracemalloc.stop()
    assert psutil.Process().num_fds() - open_files < 150
    assert len(data.train) * context > 10**12 and len(data.eval) * context < 10_010_000
    assert all(batch["mask"].shape == (64, context) for batch in batches)
    order = np.concatenate([reader(data.train).indices(10**9, index) for index in range(4)])
    assert len(set(order)) == 256 and set(order * 8 // len(data.train)) == set(range(8))
    last = data.train[len(data.train) - 1]
    assert (last["tokens"][-2], last["segments"][-2], last["mask"].sum()) == (999 % 256, 1, 1022)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_too_much_raw_text_is_refused_with_advice(tmp_path, monkeypatch, name):
    monkeypatch.setattr(loading, "MAX_RAW_BYTES", 1000)
    (tmp_path / name).write_bytes(gzip.compress(b"a" * 2000) if "gz" in name else b"a" * 2000)
    with pytest.raises(InputError, match="Run `quadriga tokenize`"):
        open_data(name, 4, "byte")


@pytest.mark.parametrize("text", ["", "x" * 70])
def test_a_text_that_is_too_short_is_refused(tmp_path, text):
    (tmp_path / "short.txt").write_text(text)
    with pytest.raises(InputError, match=f"has {len(text)} tokens, too few"):
        build("short.txt")


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"data": "missing.txt"}, "missing.txt cannot be read"),
        ({"data": []}, "args.data is empty"),
        ({"data": {"train": "a.txt"}}, "args.data.train is no source"),
        ({"eval_data": "missing.txt"}, "missing.txt cannot be read"),
        ({"eval_tokens": 0}, "args.eval_tokens"),
        ({"text_field": "a", "prompt_field": "b"}, "but not both"),
        ({"tokenizer": "bytes"}, "args.tokenizer .*byte"),
        ({"tokenizer": Path("missing.json")}, "missing.json cannot be read"),
        ({"architecture": "gpt-2"}, "args.architecture .*gpt2"),
        ({"layers": 0}, "args.layers"),
        ({"heads": "four"}, "args.heads"),
        ({"context": 2.5}, "args.context"),
        ({"dropout": 1}, "args.dropout"),
        ({"width": 12}, "multiple of 8"),
        ({"width": 10, "architecture": "gpt2"}, "multiple of 4"),
    ],
)
def test_bad_args_are_refused_by_name(rhyme, args, complaint):
    with pytest.raises(InputError, match=complaint):
        build(**{"data": rhyme} | args)
