"""Real agents, with trainers that need no JAX, on a secured coordinator."""

import asyncio
import contextlib
import json
import shutil

import psutil
import pytest
from starlette.exceptions import HTTPException

from quadriga.agent.monitoring.token_check import CACHE_SECONDS, TokenChecker
from quadriga.agent.security import parse_security
from quadriga.wire.errors import InputError
from quadriga.wire.security.tokens import new_token
from tests.support.service.agent_process import AgentProcess, is_running
from tests.support.service.cluster import dead_address
from tests.support.service.secured import make_credentials
from tests.support.waiting import wait_until


@pytest.fixture
def start_agent(secured, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(folder, **options):
            options |= {"home": str(tmp_path / "home"), "coordinator": secured.address}
            agent = AgentProcess(tmp_path / "stderr.txt", credentials=str(folder), **options)
            return stack.enter_context(contextlib.closing(agent))

        yield start


def test_no_child_inherits_credentials_and_a_revoked_worker_leaves(secured, start_agent, tmp_path):
    folder = shutil.copytree(secured.credentials / "worker", tmp_path / "private")
    (folder / "token").unlink()
    token = secured.new_token("host-7", "worker")
    env = {"QUADRIGA_TOKEN": token, "QUADRIGA_CREDENTIALS": str(folder)}
    agent = start_agent(folder, env=env | {"QUADRIGA_CA": str(folder / "ca.crt")})
    children = [agent.wait_for_spare(), agent.wait_for_guard()]
    for child in map(psutil.Process, children):
        inherited = json.dumps([wait_until(child.environ, "its environment"), child.cmdline()])
        assert token not in inherited
        assert str(folder) not in inherited
    wait_until(lambda: "Connected" in agent.stderr, "the agent to connect")

    secured.revoke(token)

    assert agent.exit_status() == 2
    assert "refused this worker: This token has been revoked" in agent.stderr
    assert token not in agent.stderr
    wait_until(lambda: not any(map(is_running, children)), "its children to go")


def test_a_worker_from_another_cluster_says_so_and_leaves(start_agent, tmp_path):
    agent = start_agent(make_credentials(tmp_path / "other") / "worker", keep_spare=False)
    assert agent.exit_status() == 2
    assert "is not signed by the CA that you gave" in agent.stderr


@pytest.mark.parametrize(
    ("folder", "message"), [("user", "a client's folder"), ("coordinator", "not a worker's")]
)
def test_a_worker_refuses_anothers_folder(secured, folder, message):
    with pytest.raises(InputError, match=message):
        parse_security(str(secured.credentials / folder), False, [], {})


def test_a_worker_leaves_loopback_only_with_credentials_or_insecure(secured):
    addresses = ["127.0.0.1:7460", "0.0.0.0:7462"]
    with pytest.raises(InputError, match=r"0\.0\.0\.0:7462 is beyond loopback"):
        parse_security(None, False, addresses, {})
    assert parse_security(None, True, addresses, {}) is None
    assert parse_security(str(secured.credentials / "worker"), False, addresses, {})


def test_a_scrapers_token_is_remembered_briefly_and_while_the_coordinator_is_away(secured):
    token, now, address = secured.new_token("scraper", "viewer"), 0, secured.address
    checker = TokenChecker(lambda: address, secured.ca, clock=lambda: now)

    async def status(token):
        try:
            await checker.require_viewer(token)
        except HTTPException as refusal:
            return refusal.status_code
        return 200

    async def story(away):
        nonlocal now, address
        assert await status(token) == 200
        now, address = now + CACHE_SECONDS, away
        assert (await status(token), await status(new_token())) == (200, 503)
        address = secured.address
        assert await status(token) == 200
        secured.revoke(token)
        assert await status(token) == 200
        now += CACHE_SECONDS
        assert await status(token) == 401
        address = away
        assert await status(token) == 503

    with dead_address() as away:
        asyncio.run(story(away))
