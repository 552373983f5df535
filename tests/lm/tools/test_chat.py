import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quadriga.lm.tools import chat
from quadriga.wire.errors import InputError
from tests.support.model_folders import TOKEN_IDS, save_llama

TEMPLATE = (
    "{% for m in messages %}{{ m.role[1] }}:{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}s:{% endif %}"
)
SAMPLING = {"tokens": 4, "temperature": 0, "seed": 0}


def save_chat_model(folder, template=TEMPLATE):
    save_llama(
        folder,
        generation_config=TOKEN_IDS,
        tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template},
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 36}))
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def talk(folder, monkeypatch):
    """Holds a conversation with a model that gives these replies, and returns what it was asked."""
    tokenizer = chat.open_model(folder).tokenizer

    def talk(lines, replies, **options):
        asked, replies = [], iter(replies)

        def generate(model, prompts, rng, *, on_tokens, stop_tokens, **_):
            asked.append(tokenizer.decode(prompts[0]).replace(" ", ""))
            for index, token in enumerate(tokenizer.encode(next(replies))):
                on_tokens(index, np.array([token]))

        monkeypatch.setattr(chat, "generate", generate)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
        return chat.converse(folder, **SAMPLING | options), asked

    return talk


def test_each_line_is_answered_with_the_conversation_so_far(talk, capsys):
    lines = b"\xef\xbb\xbfid\r\n\r\n"
    messages, asked = talk(lines, ["yes<|eot|>", "77<|eot|>"], prompt="7", system="Y")
    assert asked == ["y:Y<|eot|>s:7<|eot|>s:", "y:Y<|eot|>s:7<|eot|>s:yes<|eot|>s:id<|eot|>s:"]
    assert [message["content"] for message in messages] == ["Y", "7", "yes", "id", "77"]
    assert capsys.readouterr() == ("yes\n77\n", "")


def test_the_oldest_exchanges_make_way_and_the_system_turn_stays(talk, capsys):
    messages, asked = talk(b"d\ne\ni\n=\n", ["7<|eot|>"] * 3 + ["yes"], system="Y")
    assert asked[-1] == "y:Y<|eot|>s:i<|eot|>s:7<|eot|>s:=<|eot|>s:"
    assert len(messages) == 9
    outgrown, cut = capsys.readouterr().err.splitlines()
    assert "outgrown the model's context of 36 tokens" in outgrown
    assert "cut off after 1 tokens. --tokens" in cut


@pytest.mark.parametrize(
    ("lines", "message"),
    [(b"Y" * 40, "no room for a reply"), (b"\n\xff\xfeY\x00", "Line 2 of the input is not UTF-8")],
)
def test_a_line_that_cannot_be_answered_is_refused(talk, lines, message):
    with pytest.raises(InputError, match=message):
        talk(lines, [])


def test_a_reply_cannot_act_on_the_terminal(capsys):
    class Hostile:
        notes = ()

        def reply_to(self, _):
            return ["\x1b", "[2Jhi"]

    chat._print_reply(Hostile(), "")
    assert capsys.readouterr().out == "\\x1b[2Jhi\n"


def test_a_model_without_a_template_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no chat template\. Give --chat-template"):
        chat.converse(save_chat_model(tmp_path, None), **SAMPLING)


@pytest.mark.slow
def test_the_command_answers_piped_lines_and_compiles_once(folder, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    command = [Path(sys.executable).with_name("quadriga"), "sample", folder, "--chat", "--json"]
    command += ["--tokens=3", "--top-p=0.9", "--temperature=5", "--system=Y"]
    done = subprocess.run(command, input="7\nid\n", capture_output=True, text=True, check=True)
    messages = json.loads(done.stdout)["messages"]
    assert [message["role"][0] for message in messages] == list("suaua")
    assert messages[2]["content"] or messages[4]["content"]
    assert done.stderr.count("Compiling jit(decode)") == 1
