"""Speaks HTTP on a connection through uvicorn."""

import asyncio
import math
from collections.abc import Callable

import anyio.to_thread
from starlette.types import ASGIApp
from uvicorn.config import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from quadriga.wire.transport.http_port import SILENCE_SECONDS


def protocol_factory(app: ASGIApp) -> Callable[[], asyncio.Protocol]:
    """Returns what makes the protocol of each connection on the running event loop."""
    # Pages run on threads. With the default of 40, pages that hang would starve /healthz.
    anyio.to_thread.current_default_thread_limiter().total_tokens = math.inf
    config = Config(
        app,
        http=_Protocol,
        ws="none",
        # A private coordinator knows its owner by the client's address, which no header may set.
        proxy_headers=False,
        timeout_keep_alive=math.ceil(SILENCE_SECONDS),
        h11_max_incomplete_event_size=2**16,
        log_config=None,
        log_level="error",
    )
    return lambda: _Protocol(config, ServerState(), app_state={})


class _Protocol(H11Protocol):
    """Drops a client that stalls within a request or a response. uvicorn has no such limit."""

    _timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        self._restart_timer()
        super().data_received(data)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(SILENCE_SECONDS, self._on_silence)

    def _on_silence(self) -> None:
        if self.tasks and not self.flow.write_paused:  # The page is slow, and not the client.
            self._restart_timer()
        else:
            self.transport.abort()
