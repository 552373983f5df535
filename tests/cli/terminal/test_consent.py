"""`explain` runs a job's code, so it asks first unless the job is the user's own."""

import contextlib
import io
import sys

import pytest

from quadriga.cli.commands import model
from quadriga.cli.main import main
from quadriga.client import Client
from quadriga.coordinator.access import owner
from tests.support.infrastructure.other_users import BOB, needs_root, tunnel
from tests.support.service.coordinator_process import CoordinatorProcess, PlayedAgent
from tests.support.service.secured import JOB, SecuredCoordinator, make_credentials
from tests.support.service.trainer_events import started, steps
from tests.support.waiting import wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


class CodeRanError(Exception):
    pass


@pytest.fixture
def explain(monkeypatch, capsys):
    """Gives "ran" if the job's process would have started, or else what the user was told."""

    def start_process(*_):
        raise CodeRanError

    monkeypatch.setattr(model, "_run", start_process)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.

    def explain(job, address, *flags, stdin=None):
        words = ["explain", job.id, "--step", "1", "--coordinator", address, *map(str, flags)]
        monkeypatch.setattr(sys, "argv", ["quadriga", *words])
        monkeypatch.setattr(sys, "stdin", stdin or io.StringIO("y\n"))
        with pytest.raises((SystemExit, CodeRanError)) as ending:
            main()
        told = capsys.readouterr().err
        return "ran" if ending.type is CodeRanError else f"status {ending.value.code}: {told}"

    return explain


def trained(client, agent):
    job = client.submit(JOB | {"resources": agent.only, "env": {"LD_PRELOAD": "./theirs.so"}})
    wait_until(lambda: agent.call().assignments, "an assignment")
    agent.say(job, started(), steps(1, 1, lambda _: {"loss": 1.0}))
    return job


@contextlib.contextmanager
def serving(home, *flags):
    coordinator = CoordinatorProcess(home, *flags)
    try:
        with Client(coordinator.address) as client:
            yield coordinator, client
    finally:
        coordinator.kill()


def test_a_colleagues_job_runs_only_with_consent(tmp_path, explain):
    credentials = make_credentials(tmp_path / "credentials")
    with SecuredCoordinator(credentials, tmp_path / "home") as secured:
        agent = secured.played_agent("worker", secured.first_token("worker"))
        job = trained(secured.client(secured.first_token("user")), agent)
        as_admin = (job, secured.address, "--credentials", credentials / "admin")
        assert explain(*as_admin) == (
            f"status 2: Job {job.id} was submitted by user. This would run its code on this "
            "machine, as you, with its own LD_PRELOAD. If you trust it, pass --trust.\n"
        )
        assert "Nothing was run" in explain(*as_admin, stdin=Terminal("\n"))
        assert explain(*as_admin, stdin=Terminal("y\n")) == "ran"
        assert explain(*as_admin, "--trust") == "ran"
        assert explain(job, secured.address, "--credentials", credentials / "user") == "ran"


def test_a_job_from_a_time_when_anyone_could_submit_stays_suspect(tmp_path, explain):
    with serving(tmp_path, "--insecure") as (coordinator, client):
        anyones = trained(client, PlayedAgent(coordinator, "first"))
        assert "submitted by anyone" in explain(anyones, coordinator.address)
    with serving(tmp_path) as (coordinator, client):
        own = trained(client, PlayedAgent(coordinator, "second"))
        assert "submitted by anyone" in explain(anyones, coordinator.address)
        assert explain(own, coordinator.address) == "ran"


def test_the_time_since_which_a_database_is_private_outlasts_restarts(tmp_path):
    database = tmp_path / "quadriga.db"
    first = owner.private_since(database)
    assert owner.private_since(database) == first > 0
    owner.record_as_open(database)
    assert owner.private_since(database) > first


def test_all_jobs_of_a_runs_home_are_its_owners_until_it_is_opened(tmp_path):
    (tmp_path / "run.lock").touch()
    assert owner.private_since(tmp_path / "quadriga.db") == 0
    owner.record_as_open(tmp_path / "quadriga.db")
    assert owner.private_since(tmp_path / "quadriga.db") > 0


@needs_root
def test_another_users_server_is_not_believed_that_a_job_is_ours(tmp_path, explain):
    with serving(tmp_path) as (coordinator, client):
        job = trained(client, PlayedAgent(coordinator, "worker"))
        # Bob's address, behind which root's connection gets the answers that an owner gets.
        with tunnel(0, coordinator.address) as roots, tunnel(BOB, roots) as bobs:
            assert explain(job, roots) == "ran"
            assert "submitted by anyone" in explain(job, bobs)
