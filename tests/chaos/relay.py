"""A stretch of network on loopback that can fall silent."""

import contextlib
import socket
import threading

from quadriga.wire.transport.channels import split_address


class Relay:
    """Passes connections on to `target` while `flowing` is set.

    Otherwise nothing is refused or closed: as in a real partition, bytes just arrive late.
    """

    def __init__(self, target, flowing):
        self._target, self._flowing = split_address(target), flowing
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _in_background(self._accept)

    def close(self):
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._connect, self._listener.accept()[0])

    def _connect(self, near):
        self._flowing.wait()
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            answers = _in_background(self._pump, far, near)
            self._pump(near, far)
            answers.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _hang_up(sink)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
