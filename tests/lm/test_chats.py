"""Chats as the data of `task: lm`: their rows and shards, and the template's way to the export."""

import json

import numpy as np
import pytest

from quadriga.corpus.shards import writer
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.corpus.tokenizers.choice import TOKENIZER_FILE, load_tokenizer
from quadriga.lm import build
from quadriga.lm.data import open_data
from quadriga.lm.tools.evaluate import evaluate
from quadriga.lm.tools.export import export
from quadriga.lm.tools.stored import open_model
from quadriga.wire.errors import InputError
from tests.support.chats import bracketed, chat
from tests.support.corpora import all_rows, shown, write_json_lines, write_texts
from tests.support.model_folders import TOKEN_IDS, save_llama
from tests.support.training.small_tasks import train

PLAIN = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
ENDED = (
    "{% for m in messages %}{{ 'Y:' if m.role == 'assistant' else '=' }}{{ m.content }}<|eot|>\n"
    "{% endfor %}"
)
TINY = {"layers": 1, "heads": 1, "width": 8, "context": 32, "tokenizer": "byte"}


def write_chats(path, chats):
    return write_json_lines(path, ({"messages": messages} for messages in chats))


@pytest.fixture
def chats(tmp_path):
    many = [chat("q" * (n % 3), f"r{n}", "é", "s" * (n % 5)) for n in range(60)]
    return write_chats(tmp_path / "chats.jsonl", many)


def rows_of(path, context):
    return open_data(path, context, "byte", {"default": PLAIN}, eval_data=path).train


def test_chats_share_rows_and_every_reply_is_learned(tmp_path):
    rows = rows_of(write_chats(tmp_path / "a.jsonl", [chat("A", "B"), chat(*"CDEF")]), 24)
    assert shown(rows) == [("u:C;a:D;u:E;a:Fu:A;a:B__", ".....D;......F;.....B;..")]
    assert rows[0]["segments"].tolist() == [0] * 15 + [1] * 7 + [2] * 2


def test_long_chats_and_those_with_nothing_to_learn_are_counted(tmp_path, caplog):
    idle = [chat("A"), chat("A", " "), [], None]
    path = write_chats(tmp_path / "a.jsonl", [*idle, chat(*"ABCD"), chat("A" * 9, "B")])
    assert shown(rows_of(path, 10)) == [("u:A;a:B;u:", ".....B;...")]
    assert "left out 4 records with nothing to learn" in caplog.text
    assert "1 training records lose their end, and 1 are left out" in caplog.text
    with pytest.raises(InputError, match=r"no prompt short enough.*Raise args\.context"):
        rows_of(path, 5)


def test_a_text_that_is_passed_over_for_a_chat_is_reported(chats, tmp_path, caplog):
    rows_of(chats, 32)
    assert "both a chat and a text" not in caplog.text
    both = [{"instruction": "A", "output": "B", "text": "A B"}]
    assert shown(rows_of(write_json_lines(tmp_path / "a.jsonl", both), 7))[0][0] == "u:A;a:B"
    assert "both a chat and a text" in caplog.text


@pytest.mark.parametrize("text", ["", "xyz"])
def test_a_text_beside_a_chat_decides_neither_the_vocabulary_nor_whether_there_is_data(
    tmp_path, text
):
    path = write_json_lines(tmp_path / "a.jsonl", [{"messages": chat("A", "é"), "text": text}] * 9)
    for data in (path, {"chats": {"path": path, "weight": 1}}):
        task = build(data, chat_template=PLAIN, **TINY | {"tokenizer": "char"})
        assert bracketed(task.preview()) == "u:A;a:«é;»"
    assert tokenize([path], tmp_path / "out", "char", chat_template=PLAIN)["layout"] == "chats"


def test_data_with_nothing_to_learn_is_refused(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [chat("A", ""), chat("A")])
    with pytest.raises(InputError, match=r"a\.jsonl: there is nothing to learn"):
        rows_of(path, 10)
    with pytest.raises(InputError, match=r"a\.jsonl: there is nothing to learn"):
        tokenize([path], tmp_path / "shards", "byte", chat_template=PLAIN)


def test_a_chat_that_the_template_refuses_is_named(chats, tmp_path):
    refusing = PLAIN + "{{ raise_exception('No 7') if messages[1].content == 'r7' }}"
    with pytest.raises(InputError, match=r"chats\.jsonl, line 8: .* refuses this chat: No 7"):
        build(chats, **TINY, chat_template=refusing)
    misspelled = [chat("A", "B"), [*chat("A"), {"role": "asistant", "content": "B"}]]
    with pytest.raises(InputError, match="line 2: message 2 has the role 'asistant', which"):
        rows_of(write_chats(tmp_path / "a.jsonl", misspelled), 10)
    with pytest.raises(InputError, match=r"line 1: this is a chat, .* has no chat template"):
        build(chats, **TINY)


def test_shards_give_the_rows_of_the_files_and_keep_their_template(chats, tmp_path, monkeypatch):
    folder = tmp_path / "shards"
    assert tokenize([chats], folder, "byte", chat_template=PLAIN)["layout"] == "chats"
    direct, stored = build(chats, **TINY, chat_template=PLAIN), build(folder, **TINY)
    np.testing.assert_equal(all_rows(stored.train_data), all_rows(direct.train_data))
    assert (stored.metadata, stored.data_fingerprint) == (direct.metadata, direct.data_fingerprint)
    with pytest.raises(InputError, match="made with a chat template that the model does not have"):
        build(folder, **TINY, chat_template=ENDED)
    with pytest.raises(InputError, match="the chat template has changed"):
        tokenize([chats], folder, "byte", chat_template=ENDED)

    monkeypatch.setattr(writer, "SHARD_TOKENS", 300)
    assert tokenize([chats], folder, str(folder), overwrite=True)["shards"] > 2
    apart, whole = (all_rows(rows_of(str(data), 32)) for data in (folder, chats))
    learned = [sorted(rows["targets"][rows["mask"]]) for rows in (apart, whole)]
    assert learned[0] == learned[1]


def test_chats_mix_with_text_and_check_shows_the_first(chats, tmp_path):
    texts = write_texts(tmp_path / "texts.jsonl", ["some text"] * 40)
    data = {"a": {"path": texts, "weight": 1}, "b": {"path": chats, "weight": 1}}
    task = build(data, **TINY | {"tokenizer": "char"}, chat_template=PLAIN)
    assert bracketed(task.preview()) == "u:;a:«r0;»u:é;a:;"
    assert task.eval_sets.keys() == {"a", "b"}
    assert task.train_data.sources["a"][0].keys() == task.train_data.sources["b"][0].keys()
    with pytest.raises(InputError, match="plain texts and chats cannot be in one data set"):
        build([texts, chats], **TINY, chat_template=PLAIN)


def test_another_template_is_a_change_of_the_data_even_with_the_same_tokens(chats):
    old = build(chats, **TINY, chat_template=PLAIN)
    assert old.data_change(old.data_fingerprint, old.metadata) == ""
    for template in (ENDED, PLAIN + "{{ 'a:' if add_generation_prompt }}"):
        change = build(chats, **TINY, chat_template=template).data_change
        assert "another template" in change(old.data_fingerprint, old.metadata)


def test_a_template_is_a_text_a_file_or_a_model(chats, tmp_path):
    (tmp_path / "notepad.jinja").write_bytes(f"\ufeff{ENDED}\n".replace("\n", "\r\n").encode())
    (tmp_path / TOKENIZER_FILE).write_text(
        json.dumps({"characters": None, "chat_templates": {"default": ENDED}})
    )
    sources = (ENDED, tmp_path / "notepad.jinja", tmp_path)
    assert len({bracketed(build(chats, **TINY, chat_template=s).preview()) for s in sources}) == 1
    for source, complaint in [
        ("gone.jinja", "gone.jinja cannot be read"),
        (chats, "has no chat template in it"),
        ("{% for %}", "not valid Jinja"),
    ]:
        with pytest.raises(InputError, match=rf"args\.chat_template.*{complaint}"):
            build(chats, **TINY, chat_template=source)


@pytest.mark.slow
def test_the_export_has_the_template_of_training_and_stops_at_the_end_of_a_turn(tmp_path):
    model = save_llama(tmp_path / "model", generation_config=TOKEN_IDS)
    data = write_chats(tmp_path / "a.jsonl", [chat("77", "yes")] * 40)
    task = build(data, pretrained=model, chat_template=ENDED)
    result = train(task, steps=1, diagnostics_every=0, checkpoints=tmp_path / "saves")
    assert open_model(result.checkpoint).tokenizer.chat_templates == {"default": ENDED}

    export(result.checkpoint, str(folder := tmp_path / "export"))
    exported = load_tokenizer(str(folder))
    assert exported.chat_templates == {"default": ENDED}
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert exported.decode(stops) == "</s><|eot|>"
    measured = evaluate(str(folder), [data], held_out=True)
    assert measured["tokens"] == 4 * 2
    assert measured["loss"] == pytest.approx(result.metrics["eval/loss"], rel=1e-5)
