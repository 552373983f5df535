import dataclasses
import gzip
import itertools
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from quadriga.corpus.loading import open_corpus
from quadriga.corpus.readers.records import FieldNames
from quadriga.corpus.shards import output, writer
from quadriga.corpus.shards.format import INDEX_FILE, ShardEntry, ShardIndex, column_paths
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokenizers.base import Bytes, Characters
from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE, load_tokenizer
from quadriga.corpus.tokens import chunks, in_memory
from quadriga.lm import build
from quadriga.lm.data import open_data, open_eval_data
from quadriga.train import Task
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import open_source
from quadriga.wire.errors import InputError
from tests.support.corpora import (
    END,
    all_rows,
    prose,
    saved,
    train_tokenizer,
    write_json_lines,
    write_texts,
)
from tests.support.files import write_files
from tests.support.tokenizer_folders import spacing_tokenizer


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learned_pairs(*sources):
    """Every token that is a target, after the token before it."""
    return sorted(
        pair
        for rows in map(all_rows, sources)
        for pair in zip(
            *(rows[f][rows["mask"]].tolist() for f in ("tokens", "targets")), strict=True
        )
    )


def shown(rows):
    """Rows of bytes as text: what the model reads, and its targets with a dot for the masked."""
    batch = all_rows(rows)
    targets = np.where(batch["mask"], batch["targets"], ord("."))
    texts = [[bytes(row).decode() for row in part.tolist()] for part in (batch["tokens"], targets)]
    return [(read.replace("\0", "_"), learned) for read, learned in zip(*texts, strict=True)]


def write_pairs(path, pairs):
    return write_json_lines(path, ({"prompt": p, "completion": c} for p, c in pairs))


def write_bin(path, ids):
    np.array(ids, "<u2").tofile(path)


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
    ]
    write_pairs(tmp_path / "a.jsonl", pairs)
    assert shown(open_eval_data("a.jsonl", 6, Bytes())) == [
        ("abCdE_", ".C.EF."),
        ("ghI___", ".IJ..."),
        ("klmnOP", "...OPQ"),
        ("bCD___", "C.E..."),
    ]
    assert "1 evaluation records lose the end of their answer, and 1 are left out" in caplog.text


def test_an_answer_ends_with_the_end_of_text_and_no_record_is_split_for_evaluation(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 200)
    library = train_tokenizer("gpt2")
    pairs = [(prose(3, n), prose(2, -n) + ".") for n in range(1, 60)]
    tokenize([write_pairs(tmp_path / "a.jsonl", pairs)], tmp_path / "out", saved(library, tmp_path))
    expected = []
    for prompt, completion in pairs:
        answer = library.encode(completion).ids
        expected += itertools.pairwise([library.encode(prompt).ids[-1], *answer, 0])
    data = open_data("out", 64)
    assert learned_pairs(data.train, data.eval) == sorted(expected)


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
    assert tokenize(["a.txt"], tmp_path / "out", "char").eval_tokens == 10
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


def test_evaluation_past_its_bound_takes_evenly_spaced_rows(tmp_path):
    (tmp_path / "a.txt").write_text("aabbccddeeffgghhiijj.")
    rows = open_eval_data("a.txt", 2, Bytes(), eval_tokens=8)
    assert [read for read, _ in shown(rows)] == ["aa", "cc", "ff", "hh"]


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


@pytest.mark.parametrize("name", [".", "train.bin"])
def test_nanogpt_s_files_are_read_with_their_characters(tmp_path, name):
    write_bin("train.bin", [0, 1, 2] * 4)
    write_bin("val.bin", [2, 2, 1])
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("z\nb"))}))
    data = open_data(name, 4)
    assert data.corpus.tokenizer.decode(data.train[0]["tokens"]) == "z\nbz"
    assert len(learned_pairs(data.train)) == 11
    assert learned_pairs(data.eval) == [(2, 1), (2, 2)]
    write_bin("train.bin", [0, 2, 1] * 4)
    assert open_data(name, 4).corpus.fingerprint != data.corpus.fingerprint


def test_nanogpt_s_files_are_refused_for_a_vocabulary_that_they_cannot_hold():
    write_bin("train.bin", [1] * 40)
    large = Characters("".join(map(chr, range(2**16 + 1))))
    with pytest.raises(InputError, match="16-bit ids, which cannot hold the 65,537 tokens"):
        open_data("train.bin", 8, large)


def test_a_meta_pkl_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    write_bin("train.bin", [0] * 20)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": MakesAFolder()}))
    with pytest.raises(InputError, match=r"meta.pkl is not a plain table .*mkdir"):
        open_data("train.bin", 4)
    assert not (tmp_path / "made").exists()


def test_a_trillion_tokens_are_shuffled_and_read_in_little_memory_and_few_files(tmp_path):
    size, count, context = 2**30, 1000, 1024
    entry = ShardEntry(size, starts=2, held_out_from=size - 2**24)
    entries = tuple(dataclasses.replace(entry, digest=str(number)) for number in range(count))
    output.write_json(tmp_path / INDEX_FILE, ShardIndex(1, "documents", "uint16", 0, entries))
    output.write_json(tmp_path / TOKENIZER_FILE, load_tokenizer("byte").to_metadata())
    for number in range(count):
        tokens, starts, _ = column_paths(tmp_path, number)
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
    monkeypatch.setattr(in_memory, "MAX_RAW_BYTES", 1000)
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
        ({"data": {"train": "a.txt"}}, "args.data must be text"),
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
