import contextlib
import socket
from http import HTTPStatus

from quadriga.wire.security.server_certificate import load_server_certificate
from quadriga.wire.transport.http_server import HttpServer, text_response
from tests.support.secured import https_get, make_credentials

# The first bytes of a TLS handshake, which promise 200 more.
HALF_A_HELLO = b"\x16\x03\x01\x00\xc8\x01"


@contextlib.contextmanager
def echoing(tls=None):
    def echo(request):
        return text_response(HTTPStatus.OK, f"{request.path} {request.query} {request.token}")

    with HttpServer("127.0.0.1", 0, echo, tls) as server:
        server.start()
        yield ("127.0.0.1", server.port)
        server.shutdown()


def test_clients_that_stall_before_or_in_the_handshake_hold_up_nobody(tmp_path):
    folder = make_credentials(tmp_path) / "coordinator"
    with (
        echoing(load_server_certificate(folder).for_http) as address,
        socket.create_connection(address),
        socket.create_connection(address) as stalled,
    ):
        stalled.sendall(HALF_A_HELLO)
        ca = (folder / "ca.crt").read_text()
        answer = https_get(f"127.0.0.1:{address[1]}", "/path?a=b+c", ca, "secret")
    assert answer == (200, "/path {'a': 'b c'} secret\n")


def test_a_connection_serves_many_requests_but_no_body_passes_for_one():
    body = b"GET /body HTTP/1.1\r\n\r\n"
    with echoing() as address, socket.create_connection(address, timeout=20) as connection:
        connection.sendall(
            b"GET /first HTTP/1.1\r\n\r\n"
            b"GET /second HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        with connection.makefile("rb") as answers:
            paths = [line.split()[0] for line in answers if line.startswith(b"/")]
    assert paths == [b"/first", b"/second"]
