from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from quadriga.wire.errors import InputError
from quadriga.wire.transport import channels


def test_addresses_may_be_names_or_either_kind_of_ip():
    addresses = channels.parse_addresses("node-1.lan:7460, 10.0.0.1:1,[::1]:65535")
    parts = [channels.split_address(address) for address in addresses]
    assert parts == [("node-1.lan", 7460), ("10.0.0.1", 1), ("::1", 65535)]
    assert [channels.join_address(*part) for part in parts] == addresses


@pytest.mark.parametrize("text", ["", "host", ":1", "http://host:1", "host:65536", "::1:1"])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(InputError, match="Use HOST:PORT"):
        channels.parse_addresses(text)


def test_only_this_machines_own_names_are_loopback():
    assert all(map(channels.is_loopback, ["localhost", "127.0.0.2", "::1", "[::1]"]))
    assert not any(map(channels.is_loopback, ["0.0.0.0", "::", "", "127.0.0.1.example.com"]))


def test_two_servers_cannot_share_a_port():
    first, second = (
        grpc.server(ThreadPoolExecutor(1), options=channels.SERVER_OPTIONS) for _ in range(2)
    )
    port = first.add_insecure_port("127.0.0.1:0")
    first.start()
    with pytest.raises(RuntimeError, match="Failed to bind"):
        second.add_insecure_port(f"127.0.0.1:{port}")
    first.stop(None).wait()
