import importlib

import pytest

from quadriga.client import InputError
from quadriga.client.submission import prepare
from quadriga.client.task_arguments import BUILT_IN_ARGUMENTS
from quadriga.train.core.binding import signature_of
from quadriga.wire.jobs.spec import BUILT_IN_TASKS
from tests.support.files import write_files

PLAIN = "def build(width=1, *, depth=2): ...\n"


def prepared(folder, source, path, task="task.py:build"):
    job = {"task": task, "steps": 1, "batch_size": 1, "sweep": {"parameters": {path: [2, 4]}}}
    return prepare(job, write_files(folder, {"task.py": source}))


@pytest.mark.parametrize("task", ["task.py:build", "lm"])
def test_a_mistyped_argument_is_refused_before_anything_runs(tmp_path, task):
    with pytest.raises(InputError, match=r"args.widht, .* Did you mean 'width'"):
        prepared(tmp_path, f"raise SystemExit\n{PLAIN}", "args.widht", task)


@pytest.mark.parametrize(
    ("source", "path"),
    [
        (PLAIN, "args.depth.encoder"),
        ("def build(**sizes): ...", "args.other"),
        (f"@configurable\n{PLAIN}", "args.other"),
        (f"{PLAIN}build = configurable(build)", "args.other"),
        (f"{PLAIN}from models import make as build", "args.other"),
        ("def build(:", "args.other"),
    ],
)
def test_an_argument_that_the_task_may_have_passes(tmp_path, source, path):
    assert prepared(tmp_path, source, path).spec.sweep.total == 2


@pytest.mark.parametrize("task", BUILT_IN_TASKS)
def test_the_client_knows_the_arguments_of_each_built_in_task(task):
    module, _, name = BUILT_IN_TASKS[task].partition(":")
    build = getattr(importlib.import_module(module), name)
    assert sorted(BUILT_IN_ARGUMENTS[task]) == sorted(signature_of(build).parameters)
