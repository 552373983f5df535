"""The HTTP server of the coordinator and of the agent. It answers GET, with or without TLS."""

import re
import socket
import socketserver
import ssl
import sys
import threading
from collections.abc import Callable, Mapping
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from quadriga.wire.transport.channels import is_loopback

PLAIN_TEXT = "text/plain; charset=utf-8"
PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
SILENCE_SECONDS = 30


class Request(NamedTuple):
    path: str
    query: Mapping[str, str]
    headers: Message
    # The connection's two ends.
    caller: tuple[str, int]
    server: tuple[str, int]

    @property
    def names_loopback(self) -> bool:
        """A web site can point its own name at 127.0.0.1, and a browser then lets it read here."""
        return is_loopback(re.sub(r":[0-9]+$", "", self.headers.get("Host", "localhost")))

    @property
    def token(self) -> str:
        """From `Authorization: Bearer`. Empty without one."""
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = PLAIN_TEXT
    headers: Mapping[str, str] = {}


def text_response(status: HTTPStatus, sentence: str) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else {}
    return Response(status, f"{sentence}\n".encode(), headers=headers)


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


class HttpServer(socketserver.ThreadingTCPServer):
    """Each connection has a thread, on which `answer` runs, so a slow client delays no other."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(
        self,
        host: str,
        port: int,
        answer: Callable[[Request], Response],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """Takes the port. Raises OSError."""
        self.address_family = address_family(host)
        self.answer, self._tls = answer, tls
        super().__init__((host, port), _Handler)
        self.port = self.server_address[1]

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        # This is the connection's own thread. On the accepting one, a stalled handshake would
        # hold up every other client.
        request.settimeout(SILENCE_SECONDS)
        if self._tls and request.recv(1, socket.MSG_PEEK).isalpha():  # As in "GET", and not TLS.
            request.recv(2**16)  # Left unread, it would turn the close into a reset.
            request.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\nThis port uses TLS. Use https://.\n")
            return
        with self._tls.wrap_socket(request, server_side=True) if self._tls else request as stream:
            super().finish_request(stream, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up or fails its handshake is not the operator's concern."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        ends = self.client_address[:2], self.connection.getsockname()[:2]
        response = self.server.answer(Request(path, dict(parse_qsl(query)), self.headers, *ends))
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.body)),
            "X-Content-Type-Options": "nosniff",
            **response.headers,
        }
        if "Content-Length" in self.headers or "Transfer-Encoding" in self.headers:
            headers["Connection"] = "close"  # The unread body must not pass for the next request.
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    def log_message(self, format: str, *args: object) -> None:
        """A line for every scrape would drown the log."""
