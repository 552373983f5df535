import concurrent.futures
import contextlib
import http.client
import socket
import ssl
import subprocess
import sys
import threading
from http import HTTPStatus

import pytest
from starlette.responses import Response
from starlette.routing import Route

from quadriga.wire.security.server_certificate import load_server_certificate
from quadriga.wire.transport import http_port, http_protocol
from quadriga.wire.transport.http_app import make_app, text_response
from tests.support.service.secured import https_get, make_credentials

# The first bytes of a TLS handshake, which promise 200 more.
HALF_A_HELLO = b"\x16\x03\x01\x00\xc8\x01"
PATIENCE_SECONDS = 20


def echo(request):
    return text_response(HTTPStatus.OK, f"{request.url.path} {request.client.host}")


def serve(tls=None, host="127.0.0.1", **pages):
    routes = [Route(f"/{name}", page) for name, page in pages.items()] + [Route("/{any}", echo)]
    app = make_app(routes, not_found="No.", not_loopback=None)
    listener = http_port.listen(host, 0)
    http_port.serve_in_background(listener, lambda: app, tls)
    return "127.0.0.1", listener.getsockname()[1]


def ask(address, path, method="GET", **headers):
    connection = http.client.HTTPConnection(*address, timeout=PATIENCE_SECONDS)
    with contextlib.closing(connection):
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def read_to_the_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(2**20):
            received += more
    return received


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_credentials(tmp_path_factory.mktemp("credentials")) / "coordinator"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(http_port, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(http_protocol, "SILENCE_SECONDS", 0.5)


def test_clients_that_stall_before_or_in_the_handshake_hold_up_nobody(folder):
    address = serve(load_server_certificate(folder).for_http)
    with socket.create_connection(address), socket.create_connection(address) as stalled:
        stalled.sendall(HALF_A_HELLO)
        answer = https_get(f"127.0.0.1:{address[1]}", "/path", (folder / "ca.crt").read_text(), "")
    assert answer == (200, "/path 127.0.0.1\n")


def test_a_failed_handshake_ends_only_its_own_connection(folder):
    address = serve(load_server_certificate(folder).for_http)
    with socket.create_connection(address) as doubter, pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(doubter, server_hostname="localhost")
    assert ask(address, "/path") == (400, b"This port uses TLS. Use https://.\n")


@pytest.mark.parametrize("sent", [b"", b"GET /half HT", HALF_A_HELLO])
def test_a_client_that_falls_silent_is_dropped(impatient, folder, sent):
    tls = load_server_certificate(folder).for_http if sent == HALF_A_HELLO else None
    with socket.create_connection(serve(tls), PATIENCE_SECONDS) as connection:
        connection.sendall(sent)
        assert read_to_the_end(connection) == b""


def test_a_client_that_stops_reading_is_dropped_but_one_that_waits_for_a_page_is_not(impatient):
    size, slow_has_begun, slow_may_end = 2**26, threading.Event(), threading.Event()

    def slow(request):
        slow_has_begun.set()
        slow_may_end.wait(PATIENCE_SECONDS)
        return echo(request)

    address = serve(large=lambda _: Response(bytes(size)), slow=slow)
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        socket.create_connection(address, PATIENCE_SECONDS) as stalled,
    ):
        waiting = pool.submit(ask, address, "/slow")
        assert slow_has_begun.wait(PATIENCE_SECONDS)
        stalled.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
        stalled.recv(1)
        for _ in range(2):  # Each is dropped after one limit, so the others' have passed too.
            with socket.create_connection(address, PATIENCE_SECONDS) as silent:
                read_to_the_end(silent)
        slow_may_end.set()
        assert len(read_to_the_end(stalled)) < size
        assert waiting.result()[0] == 200


def test_many_pages_that_hang_hold_up_no_other():
    count = 50
    all_there = threading.Barrier(count, timeout=PATIENCE_SECONDS)
    address = serve(meet=lambda _: text_response(HTTPStatus.OK, str(all_there.wait())))
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        assert {status for status, _ in pool.map(ask, [address] * count, ["/meet"] * count)} == {
            200
        }


def test_a_connection_serves_many_requests_but_no_body_passes_for_one():
    def request(path, more=b"", body=b""):
        return b"GET %s HTTP/1.1\r\nHost: localhost\r\n%s\r\n%s" % (path, more, body)

    body = request(b"/body")
    with socket.create_connection(serve(), PATIENCE_SECONDS) as connection:
        connection.sendall(
            request(b"/first")
            + request(b"/second", b"Content-Length: %d\r\n" % len(body), body)
            + request(b"/last", b"Connection: close\r\n")
        )
        lines = read_to_the_end(connection).splitlines()
    paths = [line.split()[0] for line in lines if line.startswith(b"/")]
    assert paths == [b"/first", b"/second", b"/last"]


def test_a_request_whose_headers_do_not_end_is_refused():
    with socket.create_connection(serve(), PATIENCE_SECONDS) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"x"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_no_header_changes_the_clients_address():
    assert ask(serve(), "/who", **{"X-Forwarded-For": "127.0.0.2"}) == (200, b"/who 127.0.0.1\n")


def test_only_reading_is_allowed():
    address = serve()
    assert ask(address, "/path", "HEAD") == (200, b"")
    assert ask(address, "/path", "POST")[0] == 405


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_an_ipv6_listener_takes_ipv4_clients_too():
    assert ask(serve(host="::ffff:127.0.0.1"), "/path")[0] == 200


def test_no_process_loads_the_http_libraries_to_start():
    modules = "quadriga.cli.main, quadriga.coordinator.server, quadriga.agent.__main__"
    code = f"import sys, {modules}; quadriga.cli.main.make_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"anyio", "starlette", "uvicorn"} & set(loaded)
