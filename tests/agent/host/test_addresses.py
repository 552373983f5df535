import asyncio
import socket

import pytest

from quadriga.agent.host.addresses import reachable_host


@pytest.mark.parametrize(
    ("bound", "host", "expected"),
    [
        ("10.0.0.7", "gpu-7", "10.0.0.7"),
        ("0.0.0.0", "gpu-7", "gpu-7"),
        ("0.0.0.0", None, "127.0.0.1"),
        ("::", None, "127.0.0.1"),
    ],
)
def test_a_server_on_every_interface_is_named_by_the_way_to_the_coordinator(bound, host, expected):
    assert asyncio.run(reachable_host(bound, host, ["127.0.0.1:7460"])) == expected


def test_a_coordinator_whose_name_does_not_resolve_yet_is_waited_for(monkeypatch, caplog):
    asked, resolve = [], socket.getaddrinfo

    def resolve_the_third_time(host, port, **options):
        asked.append(host)
        if len(asked) < 3:
            raise socket.gaierror("Name or service not known")
        return resolve("127.0.0.1", port, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_the_third_time)
    assert asyncio.run(reachable_host("0.0.0.0", None, ["a:7460", "b:7460"])) == "127.0.0.1"
    assert asked == ["a", "b", "a"]
    assert "No route to a:7460 (Name or service not known)" in caplog.text
