"""The paths of a worker's HTTP port. Pages run on threads, never on the agent's event loop."""

import asyncio
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from prometheus_client import generate_latest
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from quadriga.agent.attempts.attempt import WorkerContext
from quadriga.agent.monitoring.token_check import TokenChecker
from quadriga.wire.transport.channels import bearer_token, is_loopback
from quadriga.wire.transport.http_app import PROMETHEUS_TEXT, make_app, run_on_loop, text_response

LOOP_TIMEOUT_SECONDS = 5.0
# Each path, and whether a secured worker requires a viewer's token for it.
ROUTES = {"/metrics": True, "/healthz": False}
_NOT_LOOPBACK = "This worker has no --credentials, so it answers only as localhost or 127.0.0.1."


def worker_app(
    agent_loop: asyncio.AbstractEventLoop,
    host: str,
    snapshot: Callable[[], Collector],
    worker: WorkerContext,
) -> ASGIApp:
    security = worker.settings.security
    tokens = TokenChecker(worker.coordinator, security.credentials.ca) if security else None

    async def admit_and_snapshot(path: str, token: str) -> Collector:
        if tokens and ROUTES[path]:
            await tokens.require_viewer(token)
        return snapshot()

    def answer(path: str, request: Request) -> Response:
        work = admit_and_snapshot(path, bearer_token(request.headers.get("Authorization", "")))
        collector = run_on_loop(agent_loop, work, LOOP_TIMEOUT_SECONDS, "agent")
        if path == "/healthz":
            return text_response(HTTPStatus.OK, "ok")
        return Response(generate_latest(collector), media_type=PROMETHEUS_TEXT)

    return make_app(
        [Route(path, partial(answer, path)) for path in ROUTES],
        not_found="Try /metrics or /healthz.",
        not_loopback=_NOT_LOOPBACK if is_loopback(host) and not security else None,
    )
