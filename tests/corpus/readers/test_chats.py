"""A chat is the same however a data set stores it, or is refused with its place and cause."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from quadriga.corpus.readers.chats import Chat
from quadriga.corpus.readers.documents import layout_of, read_documents
from quadriga.corpus.readers.fields import FieldNames
from quadriga.wire.errors import InputError
from tests.support.chats import TOOL_CHAT, TOOLS, calling, chat
from tests.support.corpora import write_json_lines


def write(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    else:
        write_json_lines(path, records)
    return path


def read(path, **fields):
    with path.open("rb") as file:
        return [document.chat for document in read_documents(path, file, FieldNames(**fields))]


def share_gpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


TURNS = chat("Hi", "Yes", "Add\n\n1 2", "3", system="Be kind")
SPOKEN = share_gpt(("human", "Hi"), ("gpt", "Yes"), ("Human", "Add\n\n1 2"), ("gpt", "3"))
SAME = {
    "messages": {"messages": TURNS, "id": 7},
    "nulls": {"Messages": [turn | {"name": None, "tool_calls": None} for turn in TURNS]},
    "json text": {"messages": json.dumps(TURNS), "tools": ""},
    "sharegpt": {"conversations": share_gpt(("system", "Be kind")) + SPOKEN},
    "sharegpt with a system field": {"conversations": SPOKEN, "system": "Be kind"},
    "alpaca": {"instruction": "Add", "input": "1 2", "output": "3"}
    | {"system": "Be kind", "history": [["Hi", "Yes"]]},
}


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("form", SAME)
def test_a_chat_is_the_same_in_every_form_and_format(tmp_path, form, suffix):
    assert read(write(tmp_path / f"a{suffix}", [SAME[form]] * 2)) == [Chat(TURNS)] * 2


def test_a_cell_of_csv_may_hold_the_messages_as_json(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(TURNS)]])
    assert read(tmp_path / "a.csv") == [Chat(TURNS)]


def test_a_prompt_of_messages_is_given_and_chosen_fields_may_hold_messages(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": TURNS[:4], "completion": TURNS[4:], "x": TURNS}])
    assert [each.learned for each in read(path)] == [[4]]
    assert [each.learned for each in read(path, text="x")] == [[2, 4]]


def test_parquet_does_not_lend_one_call_the_arguments_of_another(tmp_path):
    records = [{"messages": TOOL_CHAT, "tools": TOOLS}, {"messages": TURNS, "tools": None}]
    wanted = [Chat(TOOL_CHAT, {"tools": TOOLS}), Chat(TURNS)]
    assert read(write(tmp_path / "a.parquet", records)) == wanted


@pytest.mark.skipif(not hasattr(pyarrow, "json_"), reason="this pyarrow has no JSON type")
def test_parquet_may_hold_a_content_in_its_json_type_as_datasets_writes_it(tmp_path):
    turns = chat([{"type": "text", "text": "A"}], 'Say "B"', "C", None)
    roles = pyarrow.array([turn["role"] for turn in turns])
    texts = [turn["content"] and json.dumps(turn["content"]) for turn in turns]
    contents = pyarrow.array(texts, pyarrow.json_())
    structs = pyarrow.StructArray.from_arrays([roles, contents], ["role", "content"])
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 4], structs)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == read(write(tmp_path / "a.jsonl", [{"messages": turns}]))


def test_calls_and_tools_may_be_json_text(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": null}'}}
    spoken = share_gpt(("function_call", '{"name": "f", "arguments": {"x": null}}'))
    records = [
        {"messages": [calling("f") | {"tool_calls": [call]}], "tools": json.dumps(TOOLS)},
        {"messages": spoken, "tools": list(map(json.dumps, TOOLS))},
    ]
    wanted = Chat([calling("f", x=None)], {"tools": TOOLS})
    assert read(write(tmp_path / "a.jsonl", records)) == [wanted] * 2


def test_a_chat_beside_a_text_is_read_if_there_is_a_template(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"instruction": "A", "output": "B", "text": "A B"}])
    assert layout_of([path], FieldNames()) == "documents"
    assert layout_of([path], FieldNames(prefers_chats=True)) == "chats"


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ("Hello", "messages is 'Hello'. Make it a JSON list"),
        (["Hello"], "message 1 of messages is 'Hello'. Make it an object"),
        ([{"content": "A"}], "message 1 of messages has no role"),
        ([*chat("A"), {"role": "assistant", "text": "B"}], "message 2 of messages has no content"),
        (chat("A", 7), "the content of message 2 of messages is 7"),
        (chat([{"type": "image", "url": "a.png"}]), "the content of .*parts of the type text"),
        ([calling("f") | {"tool_calls": [{"name": "f", "arguments": "{"}]}], "the arguments of"),
    ],
)
def test_a_bad_chat_is_refused_with_its_place_and_cause(tmp_path, messages, complaint):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {complaint}"):
        read(write(tmp_path / "a.jsonl", [{"messages": TURNS}, {"messages": messages}]))
