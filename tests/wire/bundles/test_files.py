import os

import pytest

from quadriga.wire.bundles import archive
from quadriga.wire.bundles import files as bundle_files
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec
from tests.support.files import write_files


def names(folder, **options):
    return sorted(bundle_files.select(folder, **options))


def named_by(folder, task="lm", **args):
    spec = parse_spec({"task": task, "args": args, "steps": 1, "batch_size": 1})
    return bundle_files.named_paths(spec, folder)


def test_hidden_generated_and_excluded_files_stay_behind(tmp_path):
    left = [".env", ".git/HEAD", "__pycache__/a.pyc", "env/pyvenv.cfg", "env/a.py", "home/db"]
    write_files(tmp_path, dict.fromkeys([*left, "history.jsonl", "task.py"], ""))
    os.mkfifo(tmp_path / "pipe")
    assert names(tmp_path, exclude=[tmp_path / "home", tmp_path / "history.jsonl"]) == ["task.py"]


def test_gitignore_files_apply_from_the_repository_root_down_and_the_innermost_wins(tmp_path):
    job = ["a.py", "a.log", "keep.log", "top.txt", "out/a.py", "sub/top.txt", "sub/a.bin", "b.bin"]
    write_files(tmp_path / "repo/job", dict.fromkeys(job, ""))
    rules = {
        ".gitignore": "*.py",
        "repo/.git/HEAD": "",
        "repo/.gitignore": "*.log\r\n/job/top.txt\r\n",
        "repo/job/.gitignore": "\ufeff!keep.log\nout/",
        "repo/job/sub/.gitignore": "*.bin",
    }
    write_files(tmp_path, rules)
    assert names(tmp_path / "repo/job") == ["a.py", "b.bin", "keep.log", "sub/top.txt"]


def test_a_job_in_an_ignored_folder_keeps_its_files(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "scratch/", "scratch/job/model.py": ""})
    assert names(tmp_path / "scratch/job") == ["model.py"]


def test_links_are_packed_as_what_they_point_to_and_loops_end(tmp_path):
    write_files(tmp_path, {"shared/text.txt": "real", "job/task.py": ""})
    (tmp_path / "job/input.txt").symlink_to("../shared/text.txt")
    (tmp_path / "job/library").symlink_to("../shared")
    (tmp_path / "job/up").symlink_to("..")
    (tmp_path / "job/dangling").symlink_to("nowhere")
    (tmp_path / "job/itself").symlink_to("itself")
    assert names(tmp_path / "job") == ["input.txt", "library/text.txt", "task.py"]
    archive.unpack(archive.archive(bundle_files.select(tmp_path / "job")), tmp_path / "copy")
    assert not (tmp_path / "copy/input.txt").is_symlink()
    assert (tmp_path / "copy/input.txt").read_text() == "real"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["*.py"], ["a.py", "lib/b.py"]),
        (["./lib/"], ["lib/b.py", "lib/c.txt"]),
        (["lib/**", "!*.txt"], ["lib/b.py"]),
        (["a.py", ".hidden"], [".hidden", "a.py"]),
    ],
)
def test_files_narrows_the_bundle(tmp_path, files, expected):
    write_files(tmp_path, dict.fromkeys(["a.py", "lib/b.py", "lib/c.txt", ".hidden"], ""))
    assert names(tmp_path, files=files) == expected


@pytest.mark.parametrize("pattern", ["*.ipynb", "../outside.txt"])
def test_a_pattern_that_matches_nothing_in_the_folder_is_refused(tmp_path, pattern):
    write_files(tmp_path, {"job/a.py": "", "outside.txt": ""})
    with pytest.raises(InputError, match="matches nothing"):
        archive.archive(bundle_files.select(tmp_path / "job", files=[pattern]))


def test_what_the_task_and_args_name_travels_even_when_git_ignores_it(tmp_path):
    ignored = ["task.py", "data/train.txt", "data/other.txt", "a.txt", "vocabulary/words"]
    write_files(tmp_path, {".gitignore": "*", **dict.fromkeys(ignored, "")})
    args = {"data": "./data/train.txt", "more": ["a.txt"], "tokenizer": "vocabulary"}
    not_paths = {"prompt": "x" * 5000, "nul": "\0", "here": ".", "empty": "", "layers": 4}
    named = named_by(tmp_path, "task.py:build", **args, **not_paths)
    assert names(tmp_path, named=named) == [
        "a.txt",
        "data/train.txt",
        "task.py",
        "vocabulary/words",
    ]


def test_all_that_the_language_model_reads_travels_even_when_git_ignores_it(tmp_path):
    read = [
        "c/meta.pkl",
        "c/train.bin",
        "c/val.bin",
        "t/config.json",
        "t/tokenizer.json",
        "v/a.txt",
    ]
    write_files(tmp_path, {".gitignore": "*", **dict.fromkeys([*read, "c/input.txt", "v/b"], "")})
    args = {"data": "c/train.bin", "eval_data": ["v/*.txt"], "tokenizer": "t/tokenizer.json"}
    assert names(tmp_path, named=named_by(tmp_path, "lm", **args)) == read


def test_a_missing_task_file_and_data_outside_the_folder_are_refused(tmp_path):
    write_files(tmp_path, {"job/a.py": "", "input.txt": ""})
    with pytest.raises(InputError, match=r"task names tsk\.py, but there is no such file"):
        named_by(tmp_path / "job", "tsk.py:build")
    with pytest.raises(InputError, match=r"args\.data names \.\./input\.txt, which is outside"):
        named_by(tmp_path / "job", data="../input.txt")
    assert named_by(tmp_path / "job", data=str(tmp_path / "input.txt")) == []


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle_files, "MAX_BUNDLE_FILES", 3)
    write_files(tmp_path, dict.fromkeys("abcd", ""))
    with pytest.raises(InputError, match="more than 3 files"):
        archive.archive(bundle_files.select(tmp_path))


def test_the_files_of_rewards_travel_and_a_missing_one_is_named(tmp_path):
    write_files(tmp_path, {"a.py": "", "lib/b.py": ""})
    assert named_by(tmp_path, "grpo", reward="a.py:f") == ["a.py"]
    assert named_by(tmp_path, "grpo", reward=["lib.b:g", "installed:h"]) == ["lib/b.py"]
    with pytest.raises(InputError, match=r"args\.reward names c\.py, but there is no such file"):
        named_by(tmp_path, "grpo", reward=["a.py:f", "c.py:f"])
