import json
import os
import subprocess

import pytest

from tests.support.corpora import (
    documents_in,
    prose,
    saved,
    train_tokenizer,
    write_json_lines,
    write_texts,
)
from tests.support.files import write_files
from tests.support.service.cluster import QUADRIGA
from tests.support.waiting import wait_until


def tokenize(*arguments, **options):
    command = [*QUADRIGA, "tokenize", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_folder_is_tokenized_without_the_extra_until_a_file_needs_it(tmp_path):
    absent = "raise ModuleNotFoundError(name=__name__)"
    modules = ("huggingface_hub.py", "jax.py", "pyarrow.py", "tokenizers.py", "transformers.py")
    write_files(tmp_path / "absent", dict.fromkeys(modules, absent))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "absent")}}
    write_files(tmp_path / "in", {"a.csv": "id,body\n1,ab\nid,body\n2,ba\n", "README.md": "About"})
    done = tokenize("in", "--out", "out", "--text-field", "body", "--json", **options)
    summary = json.loads(done.stdout)
    assert (summary["documents"], summary["repeated_headers"]) == (2, 1)
    assert "README.md" in done.stderr
    assert documents_in(tmp_path / "out") == [[0, 1], [1, 0]]

    write_files(tmp_path, {"b.parquet": ""})
    refused = tokenize("b.parquet", "--out", "out", **options)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr.splitlines() == [
        "Reading b.parquet needs the package pyarrow. In your clone of Quadriga, run: "
        "pip install '.[hf]'"
    ]


def test_chats_are_counted_and_a_locale_without_their_characters_is_no_obstacle(tmp_path):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    write_files(tmp_path, {"t.jinja": template})
    write_json_lines(tmp_path / "a.jsonl", [{"instruction": "a", "output": o} for o in ("b", "")])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONIOENCODING": "ascii"}, "check": True}
    done = tokenize("a.jsonl", "-o", "ö", "--chat-template", "t.jinja", **options)
    assert all(part in done.stdout for part in ("\\xf6", "1 chats", "1 with nothing to learn"))
    assert (tmp_path / "ö/00000.learned").read_bytes() == bytes([0, 0, 1, 1])


@pytest.mark.slow
def test_after_kill_9_the_same_command_gives_the_same_files(tmp_path):
    data = write_texts(tmp_path / "a.jsonl", [prose(300, n) for n in range(100)] * 80)
    arguments = [data, "--tokenizer", saved(train_tokenizer("gpt2"), tmp_path), "--json", "--out"]
    folder = tmp_path / "killed"
    # One core, so that there is time to kill it on any machine.
    slowed = os.environ | {"RAYON_NUM_THREADS": "1"}
    with subprocess.Popen([*QUADRIGA, "tokenize", *arguments, folder], env=slowed) as command:
        wait_until((folder / "progress.json").exists, "the first saved progress", timeout=300)
        command.kill()
    resumed = json.loads(tokenize(*arguments, folder).stdout)
    assert 0 < resumed["reused_tokens"] < resumed["tokens"]
    tokenize(*arguments, tmp_path / "whole", check=True)
    for path in (tmp_path / "whole").iterdir():
        assert (folder / path.name).read_bytes() == path.read_bytes()
