"""The commands of an operator and of a user on a secured cluster."""

import json
import sys

import pytest
import typer.main

from quadriga.cli.main import main, make_app
from tests.support.service.secured import JOB


@pytest.fixture
def quadriga(secured, monkeypatch, capsys):
    """Runs as the admin unless told otherwise. Gives standard output, or else the refusal."""
    monkeypatch.setenv("QUADRIGA_COORDINATOR", secured.address)
    monkeypatch.setenv("QUADRIGA_CREDENTIALS", str(secured.credentials / "admin"))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.

    def quadriga(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["quadriga", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        stdout, stderr = capsys.readouterr()
        assert exit.value.code == status, stderr
        return stderr if status else stdout

    return quadriga


def test_a_new_user_gets_a_folder_submits_under_their_name_and_is_revoked(quadriga, tmp_path):
    folder, job_file = tmp_path / "zoë", tmp_path / "job/job.json"
    job_file.parent.mkdir()
    job_file.write_text(json.dumps(JOB | {"resources": {"labels": {"worker": "none"}}}))
    assert quadriga("tokens", "create", "zoë@example.com", "--out", folder) == ""
    as_her = ("--credentials", folder)
    assert quadriga("whoami", *as_her).startswith("zoë@example.com, with the role user")

    job_id = quadriga("submit", job_file, *as_her).strip()
    assert " by zoë@example.com\n" in quadriga("status", job_id)
    assert "zoë@example.com" in quadriga("list", "--limit", 1)
    assert json.loads(quadriga("status", job_id, "--json"))["user"] == "zoë@example.com"
    assert "needs the role admin" in quadriga("tokens", "list", *as_her, status=2)

    quadriga("tokens", "revoke", "zoë@example.com")
    assert "revoked" in quadriga("cancel", job_id, *as_her, status=2)


def test_an_admin_grants_what_a_refusal_asks_for_and_takes_it_back(quadriga, tmp_path):
    job_file, as_her = tmp_path / "job/job.json", ("--credentials", tmp_path / "gil")
    job_file.parent.mkdir()
    job_file.write_text(json.dumps(JOB | {"priority": 3, "secrets": ["KEY"]}))
    quadriga("tokens", "create", "gil", "--out", tmp_path / "gil")
    refusal = quadriga("submit", job_file, *as_her, status=2)
    quadriga(*refusal.partition("run: quadriga ")[2].split())
    assert "Highest priority: 3. Secrets: KEY." in quadriga("whoami", *as_her)
    assert ["gil", "3", "KEY"] in map(str.split, quadriga("grants", "list").splitlines())
    quadriga("cancel", quadriga("submit", job_file, *as_her).strip())

    assert "no grant for KYE" in quadriga("grants", "revoke", "gil", "--secret", "KYE", status=2)
    quadriga("grants", "revoke", "gil")
    assert json.loads(quadriga("whoami", "--json", *as_her))["grant"]["secrets"] == []
    assert "gil" not in quadriga("grants", "list")


def test_a_printed_token_works_and_is_never_listed(quadriga, secured):
    token = quadriga("tokens", "create", "dashboard", "--role", "viewer").strip()
    own = ("--token", token, "--ca", secured.credentials / "user/ca.crt")
    me = json.loads(quadriga("whoami", "--json", *own))
    assert (me["name"], me["role"]) == ("dashboard", "viewer")
    assert me in json.loads(quadriga("tokens", "list", "--json"))
    assert token not in quadriga("tokens", "list")
    assert [t["id"] for t in json.loads(quadriga("tokens", "revoke", me["id"], "--json"))] == [
        me["id"]
    ]


def test_a_mistake_makes_no_token_and_overwrites_none(quadriga, secured):
    before, taken = secured.admin.tokens(), secured.credentials / "user"
    assert "token exists" in quadriga("tokens", "create", "ann", "--out", taken, status=2)
    assert "Did you mean 'viewer'" in quadriga("tokens", "create", "a", "--role", "view", status=2)
    assert "name cannot be" in quadriga("tokens", "create", "<b>ann</b>", status=2)
    assert "No token has" in quadriga("tokens", "revoke", "nobody", status=2)
    assert secured.admin.tokens() == before


def test_secure_says_what_it_made_and_shows_no_token(quadriga, tmp_path):
    said = quadriga("secure", tmp_path, "--host", "head.example.com")
    assert str(tmp_path / "worker") in said
    assert "is for head.example.com, localhost" in said
    assert not any(file.read_text() in said for file in tmp_path.glob("*/token"))
    assert "nothing was changed" in quadriga("secure", tmp_path)
    assert len(json.loads(quadriga("secure", tmp_path, "--renew", "--json"))["written"]) == 2


def test_every_command_that_calls_a_coordinator_takes_credentials():
    commands = typer.main.get_command(make_app()).commands
    for name, command in (
        commands | commands["tokens"].commands | commands["grants"].commands
    ).items():
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert "--coordinator" not in flags or "--credentials" in flags, name
