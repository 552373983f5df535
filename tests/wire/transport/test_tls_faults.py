"""What a client says when TLS fails, against real gRPC servers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest

from quadriga.client import Client, UnreachableError
from quadriga.coordinator.access.folders import secure
from quadriga.v1.job_service_pb2 import ListWorkersResponse
from quadriga.v1.job_service_pb2_grpc import JobServiceServicer, add_JobServiceServicer_to_server
from quadriga.wire.security.credentials import find_credentials
from quadriga.wire.transport.tls_faults import find_tls_fault
from tests.support.service.cluster import dead_address
from tests.support.service.secured import make_credentials


class Listener(JobServiceServicer):
    def __init__(self):
        self.authorizations = set()

    def ListWorkers(self, request, context):
        self.authorizations.add(dict(context.invocation_metadata()).get("authorization"))
        return ListWorkersResponse()


@contextlib.contextmanager
def serving(folder=None):
    server, listener = grpc.server(ThreadPoolExecutor(1)), Listener()
    add_JobServiceServicer_to_server(listener, server)
    if folder:
        pair = (folder / "tls.key").read_bytes(), (folder / "tls.crt").read_bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}", listener
    finally:
        server.stop(0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("credentials")
    make_credentials(root / "ours")
    make_credentials(root / "theirs")
    for name, days in (("expired", -900), ("early", 2)):
        secure(root / name, [], datetime.now(UTC) + timedelta(days=days))
    return root


@pytest.mark.parametrize(
    ("server", "client", "message"),
    [
        ("theirs/coordinator", "ours/user", "is not signed by the CA that you gave"),
        ("ours/worker", "ours/user", "is not for the name 127.0.0.1.* --renew --host 127.0.0.1"),
        ("expired/coordinator", "expired/user", "has expired.* --renew"),
        ("early/coordinator", "early/user", "is not valid yet.* clock"),
        (None, "ours/user", "does not use TLS"),
        ("ours/coordinator", None, "uses TLS. Pass --credentials"),
    ],
)
def test_a_client_names_the_fault_and_sends_no_token(root, server, client, message):
    with (
        serving(server and root / server) as (address, listener),
        Client(address, credentials=client and root / client) as caller,
        pytest.raises(UnreachableError, match=message),
    ):
        caller.workers()
    assert listener.authorizations == set()


def test_a_token_travels_under_tls_and_never_without(root):
    token = find_credentials(root / "ours/user").token
    with serving(root / "ours/coordinator") as (address, secured), serving() as (plain, unsecured):
        with Client(address, token=token, ca=root / "ours/user/ca.crt") as client:
            client.workers()
        with Client(plain, token=token) as client:
            client.workers()
    assert (secured.authorizations, unsecured.authorizations) == ({f"Bearer {token}"}, {None})


def test_tls_is_not_blamed_for_a_coordinator_that_is_away_or_sound(root):
    with dead_address() as away, serving(root / "ours/coordinator") as (sound, _):
        assert find_tls_fault([away, sound], find_credentials(root / "ours/user")) is None
    with serving() as (plain, _):
        assert find_tls_fault([plain], find_credentials()) is None
