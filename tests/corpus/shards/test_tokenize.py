import errno
import json
import os
import tracemalloc

import pytest
import tokenizers

from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.shards import output, writer
from quadriga.corpus.shards import tokenize as tokenize_module
from quadriga.corpus.shards.format import open_shards
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokens import chunks, encoding
from quadriga.wire.errors import InputError
from tests.support.corpora import (
    documents_in,
    prose,
    saved,
    train_tokenizer,
    write_json_lines,
    write_texts,
)
from tests.support.files import write_files


@pytest.fixture
def small_sizes(monkeypatch):
    """So that a few pages make many pieces, batches and shards."""
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 512)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 3000)
    monkeypatch.setattr(writer, "SHARD_TOKENS", 5000)
    monkeypatch.setattr(tokenize_module, "SAVE_INTERVAL_SECONDS", 0)


@pytest.fixture
def inputs(tmp_path):
    folder = write_files(tmp_path / "in", {"a.txt": prose(900), "c.txt": prose(700, 1)})
    write_texts(folder / "b.jsonl", [prose(n % 40, n) for n in range(80)])
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stopped(inputs, folder, after_batches):
    """As if the disk filled, and a batch had been half written."""
    batches = iter(range(after_batches - 1))

    def fail_in_time(*_):
        if next(batches, None) is None:
            raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"):
        tokenize([str(inputs)], folder, "byte", on_progress=fail_in_time)
    with max(folder.glob("*.tokens")).open("ab") as file:
        file.write(b"half")
    (folder / "00099.tokens").write_bytes(b"stray")


@pytest.mark.parametrize("style", ["gpt2", "qwen", "llama"])
def test_a_long_text_gives_the_tokens_of_the_whole(tmp_path, small_sizes, style):
    library, text = train_tokenizer(style), prose(6000) + "horse" * 600 + prose(2000, 1)
    write_files(tmp_path, {"long.txt": text})
    summary = tokenize([str(tmp_path / "long.txt")], tmp_path / "out", saved(library, tmp_path))
    assert summary["shards"] > 1
    assert documents_in(tmp_path / "out") == [library.encode(text).ids]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_so_it_does_with_published_tokenizers(tmp_path, small_sizes, name):
    hub, text = pytest.importorskip("huggingface_hub"), prose(30_000)
    library = tokenizers.Tokenizer.from_file(hub.hf_hub_download(name, "tokenizer.json"))
    write_files(tmp_path, {"long.txt": text})
    tokenize([str(tmp_path / "long.txt")], tmp_path / "out", name)
    assert documents_in(tmp_path / "out") == [library.encode(text, add_special_tokens=False).ids]


def test_a_text_that_cannot_be_cut_is_refused_past_the_limit(tmp_path, small_sizes, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_CHUNK_CHARACTERS", 5000)
    data = write_texts(tmp_path / "a.jsonl", ["a", "x" * 9000])
    with pytest.raises(InputError, match="line 2: the text has over 5,000 characters in a row"):
        tokenize([data], tmp_path / "out", saved(train_tokenizer("gpt2"), tmp_path))


def test_each_document_opens_as_its_tokenizer_says_and_has_an_end(tmp_path, small_sizes):
    library, texts = train_tokenizer("llama"), [prose(n * 37 % 500, n) + "." for n in range(40)]
    data = write_texts(tmp_path / "a.jsonl", [None, *texts, ""])
    summary = tokenize([data], tmp_path / "out", saved(library, tmp_path))
    assert documents_in(tmp_path / "out") == [[*library.encode(text).ids, 0] for text in texts]
    assert (summary["documents"], summary["blank_records"]) == (40, 2)


def test_ids_above_65535_survive(tmp_path):
    write_files(tmp_path, {"a.txt": "".join(map(chr, range(0x10000, 0x10000 + 70_000)))})
    tokenize([str(tmp_path / "a.txt")], tmp_path / "out", "char")
    assert documents_in(tmp_path / "out") == [list(range(70_000))]


def test_memory_does_not_grow_with_a_text(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 2**16)
    write_files(tmp_path, {"one line.txt": "horse " * 4_000_000})
    tracemalloc.start()
    try:
        tokenize([str(tmp_path / "one line.txt")], tmp_path / "out", "byte")
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("batches", [1, 3, 6])
def test_a_stopped_run_goes_on_to_the_same_files(
    tmp_path, inputs, small_sizes, monkeypatch, batches
):
    tokenize([str(inputs)], tmp_path / "whole", "byte")
    stopped(inputs, tmp_path / "out", batches)
    with pytest.raises(InputError, match="is not finished"):
        open_shards(tmp_path / "out")
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 7000)  # As with more cores.
    assert tokenize([str(inputs)], tmp_path / "out", "byte")["reused_tokens"] > 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("batches", [1, 2, 4])
def test_repeated_headers_are_counted_once_each_also_across_a_stop(tmp_path, small_sizes, batches):
    part = "id,text\n" + f"1,{'horse ' * 50}\n" * 3
    inputs = write_files(tmp_path / "in", {"a.csv": part * 5, "b.csv": part * 8 + "id,text\n"})
    stopped(inputs, tmp_path / "out", batches)
    summary = tokenize([str(inputs)], tmp_path / "out", "byte")
    assert summary["reused_tokens"] > 0
    assert (summary["documents"], summary["repeated_headers"]) == (39, 4 + 8)


def test_a_bad_file_can_be_mended_without_losing_the_work_before_it(tmp_path, inputs, small_sizes):
    (inputs / "d.jsonl").write_text("{")
    with pytest.raises(InputError, match=r"d.jsonl, line 1"):
        tokenize([str(inputs)], tmp_path / "out", "byte")
    write_texts(inputs / "d.jsonl", ["mended"])
    assert tokenize([str(inputs)], tmp_path / "out", "byte")["reused_tokens"] > 0
    assert bytes(documents_in(tmp_path / "out")[-1]) == b"mended"


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("change", ["a.txt", "0.txt", "tokenizer", "fields"])
def test_other_inputs_or_options_need_overwrite(tmp_path, inputs, small_sizes, is_finished, change):
    folder = tmp_path / "out"
    tokenize([str(inputs)], folder, "byte") if is_finished else stopped(inputs, folder, 3)
    before = contents(folder)
    if change.endswith(".txt"):
        write_files(inputs, {change: prose(900).swapcase()})
    options = {"tokenizer": ["char"], "fields": ["byte", FieldNames("text")]}.get(change, ["byte"])
    with pytest.raises(InputError, match=f"{change} .*changed.*--overwrite"):
        tokenize([str(inputs)], folder, *options)
    assert contents(folder) == before
    tokenize([str(inputs)], folder, *options, overwrite=True)
    tokenize([str(inputs)], tmp_path / "fresh", *options)
    assert contents(folder) == contents(tmp_path / "fresh")


def test_a_file_that_changes_while_it_is_read_is_noticed(tmp_path, inputs):
    def touch(*_):
        os.utime(inputs / "a.txt", (0, 0))

    with pytest.raises(InputError, match=r"a.txt changed while it was read"):
        tokenize([str(inputs)], tmp_path / "out", "byte", on_progress=touch)


def test_another_share_is_held_out_without_tokenizing_again(inputs):
    first = tokenize([str(inputs)], inputs / "inside", "byte", eval_share=0)
    second = tokenize([str(inputs)], inputs / "inside", "byte", eval_share=0.2)
    assert (first["eval_tokens"], second["reused_tokens"]) == (0, first["tokens"])
    assert second["eval_tokens"] == pytest.approx(0.2 * second["tokens"], rel=0.5)
    assert second["fingerprint"] != first["fingerprint"]


def test_a_folder_with_other_files_or_another_writer_is_left_alone(tmp_path, inputs):
    before = contents(inputs)
    with pytest.raises(InputError, match="has other files in it"):
        tokenize([str(inputs)], inputs, "byte", overwrite=True)
    assert contents(inputs) == before
    with output.locked(tmp_path / "out"), pytest.raises(InputError, match=r"Another .* writing"):
        tokenize([str(inputs)], tmp_path / "out", "byte")


def test_files_without_text_are_refused(tmp_path):
    write_files(tmp_path, {"a.csv": "id,text\n1,\n"})
    with pytest.raises(InputError, match=r"a.csv: there is no text"):
        tokenize([str(tmp_path / "a.csv")], tmp_path / "out", "char")


def test_texts_and_prompts_do_not_mix(tmp_path, inputs):
    write_json_lines(inputs / "d.jsonl", [{"prompt": "a", "completion": "b"}])
    with pytest.raises(InputError, match=r"d.jsonl, line 1: plain texts and prompts"):
        tokenize([str(inputs)], tmp_path / "out", "byte")


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("00000.tokens", "ab", "00000.tokens has 2 bytes, but shards.json says"),
        ("shards.json", json.dumps({"version": 3}), "version 3, and this Quadriga reads up to 2"),
        ("shards.json", "{", "shards.json is damaged"),
        ("quadriga-tokenizer.json", "", "quadriga-tokenizer.json cannot be read"),
    ],
)
def test_damaged_or_newer_shards_are_refused(tmp_path, inputs, file, content, complaint):
    tokenize([str(inputs)], tmp_path / "out", "byte")
    (tmp_path / "out" / file).write_text(content)
    with pytest.raises(InputError, match=complaint):
        open_shards(tmp_path / "out")
