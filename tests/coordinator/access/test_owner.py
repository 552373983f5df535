"""A coordinator without credentials, which Ann has started on a machine that Bob uses too."""

import asyncio
import contextlib
import http.client
import os
import tempfile
from pathlib import Path

import grpc
import pytest

from quadriga.agent.coordinator_client import CoordinatorClient
from quadriga.cli.local.home import Home
from quadriga.client import AccessError, Client
from quadriga.coordinator.api import permissions
from quadriga.coordinator.web import routes
from quadriga.v1.agent_service_pb2 import ReconcileRequest
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import open_channel, split_address
from tests.support.infrastructure.other_users import (
    ANN,
    BOB,
    as_user,
    needs_root,
    readable_by,
    tunnel,
)
from tests.support.service import coordinator_process
from tests.support.service.coordinator_process import CoordinatorProcess, coordinator_command
from tests.support.service.scripted_coordinator import ScriptedCoordinator
from tests.support.service.secured import JOB

pytestmark = needs_root

FOR_MONITORING = {"/healthz", "/readyz", "/metrics", "/discovery/workers"}


@pytest.fixture(scope="module")
def machine():
    """A folder that everyone can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def anns(machine):
    home = machine / "home"
    home.mkdir(0o755)
    os.chown(home, ANN, ANN)
    with pytest.MonkeyPatch.context() as patch:
        as_ann = lambda *words: as_user(ANN, coordinator_command(*words))  # noqa: E731
        patch.setattr(coordinator_process, "coordinator_command", as_ann)
        coordinator = CoordinatorProcess(home, "--listen", "localhost:0")
    yield coordinator
    coordinator.kill()


@pytest.fixture
def scripted():
    server = ScriptedCoordinator()
    yield server
    server.stop()


def codes(address, paths):
    found = {}
    with open_channel(address) as channel:
        for path in paths:
            call = channel.stream_stream(path)(iter([b""]), timeout=60)
            try:
                next(call, None)
                found[path] = "OK"
            except grpc.RpcError as error:
                found[path] = error.code().name
    return found


def get(address, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_bob_is_refused_every_call_but_health(anns):
    with tunnel(BOB, anns.address) as address:
        assert set(codes(address, permissions.REQUIRED_ROLES).values()) == {"PERMISSION_DENIED"}
        assert set(codes(address, permissions.PUBLIC).values()) == {"OK"}
        with Client(address) as client, pytest.raises(AccessError, match="quadriga secure"):
            client.submit(JOB | {"name": "bobs"})
    with Client(anns.address) as client:
        assert "bobs" not in [job.name for job in client.jobs()]


@pytest.mark.parametrize("host", ["127.0.0.1", "[::ffff:127.0.0.1]", "localhost"])
def test_ann_is_served_and_bob_is_not_by_any_name_of_loopback(anns, host):
    target = f"{host}:{split_address(anns.address)[1]}"
    with tunnel(ANN, target) as address, Client(address) as client:
        assert client.submit(JOB).status().state == "QUEUED"
        assert "PERMISSION_DENIED" not in codes(address, permissions.REQUIRED_ROLES).values()
    with tunnel(BOB, target) as address, Client(address) as client, pytest.raises(AccessError):
        client.jobs()


def test_bob_reads_only_what_prometheus_needs(anns):
    with tunnel(BOB, anns.http_address) as address:
        statuses = {path: get(address, path)[0] for path in routes.ROUTES}
        assert "quadriga secure" in get(address, "/")[1]
    assert statuses == {path: 200 if path in FOR_MONITORING else 403 for path in routes.ROUTES}
    with tunnel(ANN, anns.http_address) as address:
        assert get(address, "/")[0] == get(address, "/api/jobs")[0] == 200


def test_bob_reads_nothing_in_her_home(anns):
    assert (anns.home / "quadriga.db").exists()
    assert readable_by(BOB, anns.home.parent) == []


def test_her_home_serves_nobody_else_not_even_root(anns):
    with pytest.raises(InputError, match=f"belongs to the user {ANN}"):
        Home.at(anns.home).create()


def test_insecure_serves_bob(start_coordinator):
    coordinator = start_coordinator("--insecure")
    with tunnel(BOB, coordinator.address) as address, Client(address) as client:
        assert client.submit(JOB).status().state == "QUEUED"
    with tunnel(BOB, coordinator.http_address) as address:
        assert get(address, "/api/jobs")[0] == 200


def test_a_client_that_names_no_address_sends_nothing_to_bob(anns, monkeypatch):
    with tunnel(0, anns.address) as roots, tunnel(BOB, roots) as bobs:
        monkeypatch.setattr("quadriga.client.client.DEFAULT_COORDINATOR", bobs)
        with Client() as client, pytest.raises(AccessError, match="nothing was sent"):
            client.submit(JOB | {"name": "secret"})
        monkeypatch.setattr("quadriga.client.client.DEFAULT_COORDINATOR", roots)
        with Client() as client:
            assert "secret" not in [job.name for job in client.jobs()]


async def exchange(address, **options):
    client = CoordinatorClient([address], **options)
    try:
        return await client.reconcile(ReconcileRequest())
    finally:
        await client.close()


def test_a_worker_takes_no_work_from_bob_unless_it_is_insecure(scripted):
    with tunnel(BOB, scripted.address) as address:
        for name in (address, address.replace("127.0.0.1", "localhost")):
            with pytest.raises(InputError, match="Another user of this machine listens"):
                asyncio.run(exchange(name))
        assert not scripted.requests
        assert asyncio.run(exchange(address, insecure=True)) is not None


def test_a_worker_waits_for_its_coordinator_while_bob_has_the_port(scripted):
    async def story():
        with tunnel(0, scripted.address) as address:
            client = CoordinatorClient([address])
            assert await client.reconcile(ReconcileRequest()) is not None
        port = split_address(address)[1]
        with tunnel(BOB, scripted.address, port):
            assert [await client.reconcile(ReconcileRequest()) for _ in range(2)] == [None, None]
        assert len(scripted.requests) == 1
        with tunnel(0, scripted.address, port):
            assert await client.reconcile(ReconcileRequest()) is not None
        await client.close()

    asyncio.run(story())
