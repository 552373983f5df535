import socket

import pytest

from quadriga.wire.security import local_users
from quadriga.wire.security.local_users import Listener, is_trusted_caller, who_listens
from quadriga.wire.transport.channels import split_address
from tests.support.infrastructure.other_users import BOB, needs_root, tunnel


@pytest.fixture(autouse=True, params=["this system's way", "without sock_diag"])
def way(request, monkeypatch):
    if request.param == "without sock_diag":
        monkeypatch.setattr(local_users, "_has_sock_diag", lambda: False)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_a_caller_is_trusted_only_while_it_holds_its_socket(server, host):
    with socket.create_connection((host, server.getsockname()[1])) as caller:
        accepted, address = server.accept()
        assert is_trusted_caller(address, server.getsockname())
        caller.shutdown(socket.SHUT_WR)  # As a client does that has sent all of its request.
        assert is_trusted_caller(address, server.getsockname())
    # The kernel remembers the closed socket, and calls it root's.
    with accepted:
        assert not is_trusted_caller(address, server.getsockname())
    assert not is_trusted_caller(address, server.getsockname())


def test_our_listener_does_not_vouch_for_a_caller_from_its_port(server):
    assert not is_trusted_caller(server.getsockname(), ("127.0.0.1", 9))


def test_a_listener_is_known_until_it_closes(server):
    address = server.getsockname()
    assert who_listens(*address) is Listener.TRUSTED
    server.close()
    assert who_listens(*address) is Listener.NOBODY


@needs_root
def test_another_user_is_a_stranger_at_either_end(server):
    with tunnel(BOB, f"127.0.0.1:{server.getsockname()[1]}") as address:
        with socket.create_connection(split_address(address)):
            accepted, caller = server.accept()
            with accepted:
                assert not is_trusted_caller(caller, server.getsockname())
        assert who_listens(*split_address(address)) is Listener.STRANGER
