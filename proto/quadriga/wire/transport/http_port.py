"""Accepts the HTTP connections of a coordinator or an agent, and hands them to uvicorn.

uvicorn's own `Server` is not used for two reasons: it cannot tell a plain client that the port
uses TLS, and loading it with Starlette would delay every start, though most runs serve no page.
"""

import asyncio
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

AsgiApp = Callable[..., Awaitable[None]]

SILENCE_SECONDS = 30.0
_USE_TLS = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port uses TLS. Use https://.\n"


def listen(host: str, port: int) -> socket.socket:
    """Takes the port. Unlike `socket.create_server`, "::" includes IPv4. Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's algorithm only on sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, port))
    listener.listen(128)
    listener.setblocking(False)
    return listener


def serve_in_background(
    listener: socket.socket, load_app: Callable[[], AsgiApp], tls: ssl.SSLContext | None
) -> None:
    """Serves on an event loop of its own until the process ends. The first client loads the app."""

    async def serve() -> None:
        with listener:
            await _until_readable(listener)
            from quadriga.wire.transport.http_protocol import protocol_factory

            new_protocol = protocol_factory(load_app())
            async with asyncio.TaskGroup() as connections:
                while True:
                    try:
                        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                    except OSError:  # The client has left, or no file descriptor is free.
                        await asyncio.sleep(0.05)
                    else:
                        connections.create_task(_hand_over(connection, new_protocol, tls))

    threading.Thread(target=asyncio.run, args=[serve()], name="http", daemon=True).start()


async def _hand_over(
    connection: socket.socket,
    new_protocol: Callable[[], asyncio.Protocol],
    tls: ssl.SSLContext | None,
) -> None:
    # A client that stalls, hangs up or fails its handshake is not worth a line in the log.
    with suppress(OSError), connection:
        async with asyncio.timeout(SILENCE_SECONDS):
            await _until_readable(connection)
            if tls and connection.recv(1, socket.MSG_PEEK).isalpha():  # As in "GET", and not TLS.
                connection.recv(2**16)  # Unread data would turn the close into a reset.
                connection.sendall(_USE_TLS)
                return
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(new_protocol, connection.dup(), ssl=tls)


async def _until_readable(sock: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock)
