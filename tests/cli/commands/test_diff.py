"""`quadriga diff` against real coordinators, with scripted workers."""

import json
import math
import sys

import pytest

from quadriga.cli.main import main
from quadriga.client import Client, InputError
from quadriga.client.diff import comparing
from tests.support.files import write_files
from tests.support.released_home import FINISHED, INTERRUPTED, unpack
from tests.support.service.coordinator_process import CoordinatorProcess
from tests.support.service.scripted_worker import ScriptedWorker
from tests.support.service.secured import JOB, SecuredCoordinator, make_credentials

NORMS = {"grad_norm/embed": 3.0, "grad_norm/head": 4.0}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Its home is one of the first release."""
    home = unpack(tmp_path_factory.mktemp("released")) / "home"
    coordinator = CoordinatorProcess(home, "--worker-timeout", "600")
    with Client(coordinator.address) as client:
        client.job(INTERRUPTED).cancel()  # Or it would take a test's worker.
    yield coordinator.address
    coordinator.kill()


@pytest.fixture
def client(address):
    with Client(address) as client:
        yield client


@pytest.fixture
def diff(address, monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.

    def diff(*arguments):
        monkeypatch.setattr(sys, "argv", ["quadriga", "diff", "--coordinator", address, *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code == 0
        return capsys.readouterr().out

    return diff


@pytest.fixture
def start(client, address, tmp_path):
    def start(files, **keys):
        worker = ScriptedWorker(address)
        folder = write_files(tmp_path / worker.id, files)
        job = client.submit(JOB | {"steps": 30, "resources": worker.resources} | keys, folder)
        worker.start()
        worker.report(files_read={"paths": ["task.py"]})
        worker.train(range(1, 6), **NORMS)
        return job, worker

    return start


def test_it_tells_what_differs_and_shows_a_jobs_text_as_text(start, diff):
    a, first = start({"task.py": "x = 1\n", "job.yaml": "env: {KEY: hunter2}"})
    files = {"task.py": "x = 2 # \x1b[2J\n", "a\nHistory": ""}
    b, second = start(files, env={"KEY": "hunter2"}, args={"size": "4\nCode"})
    first.train(range(6, 21), **NORMS, **{"accuracy": 1, "grad_norm/x": 1, "param_norm/x": 1})
    second.train(range(6, 9), **NORMS | {"grad_norm/head": 4.000001})
    second.train([9], **NORMS | {"grad_norm/head": math.nan})
    text = diff(a.id[:9], b.id[:9])
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"args.size unset 4\\nCode", "env.KEY unset #1", "-x = 1", "+x = 2 # \\x1b[2J"} < {
        *lines
    }
    assert "Changed too, but read by neither: a\\nHistory, job.yaml." in lines
    assert "They part at step 9, in the backward pass." in lines
    assert "grad_norm/head 4 nan not finite" in lines
    assert "First layer: head, at step 9. No other differs yet." in lines
    assert "Up to step 5 they are identical, bit for bit." in lines
    assert "They are inexact from step 6, by 2.5e-07, as from rounding." in lines
    assert "That stays within 2.5e-07, and then jumps past the tolerance of 0.1%." in lines
    assert lines[-2:] == ["Only A has accuracy.", "Only A has norms of x."]
    assert "hunter2" not in text and "\x1b" not in text
    found = json.loads(diff(a.id, b.id, "--json", "--tolerance", "0"), parse_constant=pytest.fail)
    assert (found["a"]["id"], found["history"]["first_beyond"]["step"]) == (a.id, 6)
    with pytest.raises(InputError, match="tolerance is nan"):
        a.diff(b, tolerance=math.nan)


def test_a_fork_has_its_parents_settings_up_to_its_step(start, diff):
    parent, _ = start({"task.py": ""})
    fork = parent.fork(3, overrides={"seed": 7, "resources.labels.only": "nobody"})
    text = diff(parent.id, fork.id)
    for expected in ("a fork of A at step 3", "0, 7 from step 4", "A goes on to step 5."):
        assert expected in text
    assert "Identical, bit for bit, in steps 1 to 3." in text


def test_a_rollback_while_it_reads_makes_it_read_again(start, monkeypatch):
    (a, _), (b, worker) = start({"task.py": ""}), start({"task.py": ""})
    compare, calls = comparing.compare_histories, []

    def interrupted(*arguments):
        calls.append(compare(*arguments))
        if len(calls) == 1:
            worker.exit("STOPPED")
            worker.start(restored_step=2)
            worker.train(range(3, 8), loss=9.0)
        return calls[-1]

    monkeypatch.setattr(comparing, "compare_histories", interrupted)
    found = a.diff(b.id)
    assert (len(calls), found.history.first_beyond.step, found.b.rolled_back_to) == (2, 3, [2])


def test_jobs_of_the_first_release_have_no_versions_but_all_else(diff):
    text = diff(FINISHED, INTERRUPTED)
    assert "Not recorded for A: an older Quadriga ran it." in text
    assert "init_from" in text and "They part at step 1, in the forward pass." in text


def test_a_viewer_is_not_shown_code(tmp_path):
    with SecuredCoordinator(make_credentials(tmp_path / "keys"), tmp_path / "home") as secured:
        a, b = (
            secured.admin.submit(JOB, write_files(tmp_path / name, {f"{name}.py": name})).id
            for name in ("ours", "theirs")
        )
        viewer, user = (secured.client(secured.first_token(role)) for role in ("viewer", "user"))
        hidden = viewer.job(a).diff(b).code
        assert not hidden.files and hidden.unavailable.startswith("Their files differ.")
        assert [file.path for file in user.job(a).diff(b).code.files] == ["ours.py", "theirs.py"]
