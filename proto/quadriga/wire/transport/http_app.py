"""What the Starlette apps of the coordinator and the agent have in common."""

import asyncio
import re
from collections.abc import Coroutine, Mapping, Sequence
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quadriga.wire.transport.channels import is_loopback

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

T = TypeVar("T")


def make_app(
    routes: Sequence[Route],
    *,
    not_found: str,
    not_loopback: str | None,
    headers: Mapping[str, str] = {},
) -> ASGIApp:
    """Serves `routes`, adds `headers` to every response, and shows an HTTPException as text.

    With `not_loopback`, a request whose Host is not loopback is refused with that sentence: a web
    site can point its own name at 127.0.0.1, and a browser then lets it read this port.
    """

    def refuse(_request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return text_response(error.status_code, error.detail, error.headers)

    async def no_route(_scope: Scope, _receive: Receive, _send: Send) -> None:
        raise HTTPException(HTTPStatus.NOT_FOUND, not_found)

    routed = Starlette(routes=routes, exception_handlers={HTTPException: refuse})
    routed.router.redirect_slashes, routed.router.default = False, no_route

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                always = {"Date": formatdate(usegmt=True), "X-Content-Type-Options": "nosniff"}
                MutableHeaders(scope=message).update({**always, **headers})
            await send(message)

        host = re.sub(r":[0-9]+$", "", Headers(scope=scope).get("Host", "localhost"))
        answer: ASGIApp = routed
        if not_loopback and not is_loopback(host):
            answer = text_response(HTTPStatus.FORBIDDEN, not_loopback)
        await answer(scope, receive, send_with_headers)

    return app


def run_on_loop(
    loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T], seconds: float, owner: str
) -> T:
    """Lets a page's thread read state that belongs to `loop`. A stuck loop is an HTTP 503."""
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result(seconds)
    except TimeoutError:
        future.cancel()
        status = HTTPStatus.SERVICE_UNAVAILABLE
        raise HTTPException(status, f"The {owner} does not respond.") from None


def text_response(status: int, sentence: str, headers: Mapping[str, str] | None = None) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    return PlainTextResponse(f"{sentence}\n", status, headers or challenge)
