"""Files as people save them give the same documents, or a message with the place and cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os

import pyarrow
import pyarrow.parquet
import pytest

from quadriga.corpus.readers import records
from quadriga.corpus.readers.documents import texts_of
from quadriga.corpus.readers.fields import FieldNames
from quadriga.corpus.readers.inputs import find_inputs
from quadriga.wire.errors import InputError
from tests.support.files import write_files

TEXTS = ["one; two, three", 'a "quoted"\nsecond line', "Größe\u2028日本語 🐎", "x" * 200_000]


def as_json_lines(texts=TEXTS, end="\n"):
    return end.join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in texts)


def as_csv(header=("id", "text"), texts=TEXTS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *((1, text) for text in texts)])
    return file.getvalue()


def as_parquet(texts=TEXTS, **options):
    file = io.BytesIO()
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    pyarrow.parquet.write_table(table, file, row_group_size=2, **options)
    return file.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def read(folder, name, content, **fields):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(texts_of([folder / name], FieldNames(**fields)))


LINES = as_json_lines() + "\n"
HALVES = [as_json_lines(half) + "\n" for half in (TEXTS[:2], TEXTS[2:])]
ARRAY = json.dumps([{"id": 1, "text": text} for text in TEXTS], indent=1)
SAME = {
    "array.json": ARRAY,
    "array from notepad.jsonl": "\ufeff\r\n" + ARRAY.replace("\n", "\r\n") + "\r\n",
    "arrays in one line.json": "".join(json.dumps([{"text": text}]) for text in TEXTS),
    "no final newline.jsonl": as_json_lines(),
    "NOTEPAD.JSONL": "\ufeff" + as_json_lines(end="\r\n"),
    "blank lines.ndjson": "\n" + as_json_lines(end="\n \n") + "\n\n",
    "joined.jsonl": "".join("\ufeff" + half for half in HALVES),
    "nulls.jsonl": as_json_lines([None, *TEXTS, "", " \n"]),
    "c4.json.GZ": gzip.compress(LINES.encode()),
    "joined.jsonl.gz": b"".join(gzip.compress(half.encode()) for half in HALVES),
    "joined.jsonl.zst": b"".join(map(zstd, HALVES)),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "plain.csv": as_csv(),
    "excel.CSV": "\ufeff" + as_csv(("Id", " Text"), delimiter=";") + ";\r\n;\r\n",
    "spaced.csv": as_csv(("id", " text")).replace("\n1,", "\n1, "),
    "one column.csv": "text\n" + as_csv(delimiter=";").partition("\n")[2].replace("1;", ""),
    "noted.csv": "sep=;\r\n" + as_csv(delimiter=";"),
    "windows.csv": as_csv(lineterminator="\n").replace("\n", "\r\n"),
    "joined.csv": as_csv(texts=TEXTS[:2]) + as_csv(texts=TEXTS[2:]),
    "joined from excel.csv": "".join(
        "\ufeff" + as_csv(texts=half, quoting=csv.QUOTE_ALL) for half in (TEXTS[:2], TEXTS[2:])
    ),
    "tabs.tsv.gz": gzip.compress(as_csv(delimiter="\t").encode()),
    "nulls.csv": as_csv(texts=[None, *TEXTS]),
    "nulls.Parquet": as_parquet([None, *TEXTS]),
}


@pytest.mark.parametrize("name", SAME)
def test_records_are_the_same_however_they_are_saved(tmp_path, name):
    assert read(tmp_path, name, SAME[name]) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_however_an_editor_saves_it(tmp_path, encoding, newline):
    text = "Größe\n\n\t日本語 🐎" * 20_000
    assert "".join(read(tmp_path, "a", text.replace("\n", newline).encode(encoding))) == text


GOOD = '{"text": "a"}\n'
REFUSED = {
    "latin.txt": (("a\r\n" * 50_000 + "café").encode("latin-1"), "line 50001: this is not UTF-8"),
    "wide.csv": (as_csv().encode("utf-16"), "line 1: this is not UTF-8"),
    "unmarked.txt": ("plain\nwords".encode("utf-16-le"), "line 1: .*NUL character, as UTF-16"),
    "unmarked.csv": ("text\nwords".encode("utf-16-be"), "line 1: .*NUL character"),
    "zeroed.jsonl": (GOOD * 2 + "\0" * 99, "line 3: .*NUL character"),
    "latin.jsonl.zst": (
        pyarrow.compress(GOOD.encode() + b"\xe9\n", "zstd", asbytes=True),
        "line 2: this is not UTF-8",
    ),
    "short.jsonl.gz": (gzip.compress(LINES.encode())[:-30], "line 4: the file is cut short"),
    "short.txt.zst": (zstd(LINES)[:-5], r"line \d: the file is cut short"),
    "unpacked.jsonl.gz": (LINES, "line 1: .*not what its name says"),
    "short.parquet": (as_parquet()[:-20], "is cut short, damaged, or not Parquet"),
    "flipped.parquet": (
        as_parquet(compression="none", write_page_checksum=True).replace(b"three", b"thref"),
        "is cut short, damaged",
    ),
    "short array.json": (ARRAY[:-2], r"line 17 .record 5.: the file ends before the array does"),
    "cut array.json": (ARRAY[:-99], r"line 16 .record 4.: this is not JSON .Unterminated"),
    "comma.json": (ARRAY.replace("},", "}", 1), r"line 6 .record 1.: .*neither a comma nor"),
    "strings.json": ('[{"text": "a"}, "b"]', r"line 1 .record 2.: .* is not a JSON object"),
    "pretty.json": (json.dumps({"text": "a"}, indent=2), "line 1: .*one whole object on each line"),
    "short.jsonl": (GOOD + '\n{"text": "b', r"line 3: this is not JSON \(Unterminated"),
    "strings.jsonl": ('"a"\n', "line 1: .* is not a JSON object"),
    "half.jsonl": (GOOD + '{"text": "a\\ud83d"}', r"line 2: '\\ud83d' is half of a character"),
    "number.jsonl": (GOOD + '{"text": 7}', "line 2: the field holds 7, which is not text"),
    "number.parquet": (as_parquet([7]), "row 1: the field holds 7"),
    "gap.jsonl": (GOOD + '{"body": "b"}', "line 2: this record lacks the field 'text'"),
    "other.jsonl": ('{"body": "b"}', r"line 1: the fields are \['body'\].*--text-field"),
    "other.csv": ("id;body\n1;b", r"line 1 .taken as the header.: the fields are \['id', 'body'\]"),
    "twice.csv": ("text,text\na,b", "line 1 .*: two columns are named 'text'"),
    "comma.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: this row has 3 cells"),
    "break.csv": ("id,text\n1,a\nb\n", "line 3: this row has 1 cells"),
    "quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: this row is not valid CSV"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name):
    content, complaint = REFUSED[name]
    with pytest.raises(InputError, match=f"{name},? {complaint}"):
        read(tmp_path, name, content)


def test_an_array_gives_the_same_records_wherever_its_blocks_end(tmp_path, monkeypatch):
    wanted = [{"a": [True, None, -1.5e-7, {"b": "\U0001f40e\\"}], "n": n} for n in range(30)]
    (tmp_path / "a.json").write_text(json.dumps(wanted))
    for size in range(1, 70):
        monkeypatch.setattr(records, "_JSON_BLOCK_CHARACTERS", size)
        assert [each.fields for each in records.read_records([tmp_path / "a.json"])] == wanted


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 4: the line has over 1,000 characters"):
        read(tmp_path, "a.jsonl", LINES)


@pytest.mark.parametrize(
    ("fields", "texts"),
    [
        ({}, ["c", "p"]),
        ({"text": "text"}, ["t"]),
        ({"prompt": "Q", "completion": "text"}, ["t", "q"]),
    ],
)
def test_fields_are_chosen_by_name(tmp_path, fields, texts):
    assert read(tmp_path, "a.csv", "text,prompt,completion,Q\nt,p,c,q", **fields) == texts


def test_a_folder_gives_its_data_files_by_name_and_names_the_others(tmp_path):
    data = ["a [1].TXT", "b/c.jsonl.gz", "license-plates.csv"]
    others = ["README.md", "dataset_infos.json", "photo.png", "~$book.csv"]
    hidden = [".DS_Store", ".git/x.txt", "__MACOSX/._a.txt"]
    folder = write_files(tmp_path / "set [v2]", dict.fromkeys([*hidden, *others, *data[::-1]], ""))
    found = find_inputs([str(folder)])
    assert found.files == [folder / name for name in data]
    assert found.passed_over == [folder / name for name in others]


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.txt": "", "private/b.txt": ""})
    # Stands in for chmod, which does not hold back root.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "private")
    with pytest.raises(InputError, match="private cannot be listed"):
        find_inputs([str(tmp_path)])


def test_brackets_in_a_name_are_no_glob_and_no_file_is_read_twice(tmp_path):
    folder = write_files(tmp_path / "set[2]", dict.fromkeys(["a[1].txt", "a1.txt", "x/b.py"], ""))
    patterns = [f"{folder}/{name}" for name in ("a[1].txt", "**/*.py", "*.txt")]
    assert [path.name for path in find_inputs(patterns).files] == ["a[1].txt", "b.py", "a1.txt"]


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [("*.txt", "no file matches"), ("", "no file"), (".", "no data file"), ("s3://b/a", "a URL")],
)
def test_a_name_that_gives_no_file_is_refused(tmp_path, monkeypatch, pattern, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=complaint):
        find_inputs([pattern])
