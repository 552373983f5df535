"""Every path of the HTTP port, and who may read it."""

from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from quadriga.coordinator.access.authorizer import ForbiddenError, UnauthenticatedError
from quadriga.coordinator.access.owner import check_is_owner
from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.leader import UnavailableError
from quadriga.coordinator.store.read_only import UnreadableError
from quadriga.coordinator.web import charts, jobs, media, probes, sweeps, workers
from quadriga.coordinator.web.context import CoordinatorContext, PageContext
from quadriga.wire.errors import InputError
from quadriga.wire.security.tokens import Role
from quadriga.wire.transport.channels import bearer_token, is_loopback
from quadriga.wire.transport.http_app import make_app

_HEADERS = {
    # Only the page's own files run, and the browser refuses to parse any text as markup.
    # A job's images are blobs, since the request of an <img> could not carry the token.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_NOT_LOOPBACK = (
    "This coordinator has no --credentials, so it answers only as localhost or 127.0.0.1."
)
_ERROR_STATUSES: dict[type[Exception], HTTPStatus] = {
    InputError: HTTPStatus.BAD_REQUEST,
    UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    ForbiddenError: HTTPStatus.FORBIDDEN,
    StatusError: HTTPStatus.NOT_FOUND,  # A read is refused only for what does not exist.
    UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    UnreadableError: HTTPStatus.SERVICE_UNAVAILABLE,
}
_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

# These say nothing about the cluster, so they need no token.
FILES = {"/": _STATIC / "index.html"} | {
    f"/static/{file.relative_to(_STATIC).as_posix()}": file
    for file in sorted(_STATIC.rglob("*"))
    if file.suffix in _TYPES and file.name != "index.html"
}


def _static_file(file: Path, _context: object, _request: Request) -> Response:
    return Response(file.read_bytes(), media_type=_TYPES[file.suffix])


def _closing(context: PageContext, _request: Request) -> ASGIApp:
    # This status tells the browser not to ask again.
    return (
        context.open_pages.stream if context.open_pages else Response(None, HTTPStatus.NO_CONTENT)
    )


class Endpoint(NamedTuple):
    # It takes a PageContext, or if it is for monitoring a CoordinatorContext.
    page: Callable[[Any, Request], ASGIApp]
    # The role that a secured coordinator requires. With None, it asks for no token.
    role: Role | None
    # Whether a private coordinator serves it to other users too: Prometheus runs as one.
    is_for_monitoring: bool = False


ROUTES = {
    "/healthz": Endpoint(probes.healthz, None, is_for_monitoring=True),
    "/readyz": Endpoint(probes.readyz, None, is_for_monitoring=True),
    "/metrics": Endpoint(probes.metrics, Role.VIEWER, is_for_monitoring=True),
    "/discovery/workers": Endpoint(probes.worker_targets, Role.VIEWER, is_for_monitoring=True),
    "/api/jobs": Endpoint(jobs.listing, Role.VIEWER),
    "/api/job": Endpoint(jobs.one, Role.VIEWER),
    "/api/sweep": Endpoint(sweeps.one, Role.VIEWER),
    "/api/comparison": Endpoint(jobs.comparison, Role.VIEWER),
    "/api/closing": Endpoint(_closing, Role.VIEWER),
    "/api/log": Endpoint(jobs.log, Role.VIEWER),
    "/api/curves": Endpoint(charts.curves, Role.VIEWER),
    "/api/layers": Endpoint(charts.layers, Role.VIEWER),
    "/api/media": Endpoint(media.listing, Role.VIEWER),
    "/api/media/file": Endpoint(media.one, Role.VIEWER),
    "/api/workers": Endpoint(workers.listing, Role.VIEWER),
    **{path: Endpoint(partial(_static_file, file), None) for path, file in FILES.items()},
}


def coordinator_app(context: CoordinatorContext) -> ASGIApp:
    def answer(endpoint: Endpoint, request: Request) -> ASGIApp:
        if context.settings.is_private and not endpoint.is_for_monitoring:
            check_is_owner(request.scope["client"], request.scope["server"])
        if endpoint.role:
            token = bearer_token(request.headers.get("Authorization", ""))
            context.election.authorizer.authorize(token, endpoint.role)
        return endpoint.page(context, request)

    trusts_loopback = is_loopback(context.settings.http[0]) and not context.settings.security
    return app_for(
        ROUTES,
        answer,
        not_found="Try /, /metrics, /healthz or /readyz.",
        not_loopback=_NOT_LOOPBACK if trusts_loopback else None,
    )


def app_for(
    endpoints: Mapping[str, Endpoint],
    answer: Callable[[Endpoint, Request], ASGIApp],
    *,
    not_found: str,
    not_loopback: str | None,
) -> ASGIApp:
    """Serves the endpoints through `answer`, which admits the caller and supplies the context."""

    def respond(endpoint: Endpoint, request: Request) -> ASGIApp:
        try:
            return answer(endpoint, request)
        except tuple(_ERROR_STATUSES) as error:
            status = next(code for kind, code in _ERROR_STATUSES.items() if isinstance(error, kind))
            raise HTTPException(status, str(error)) from None

    routes = [Route(path, partial(respond, endpoint)) for path, endpoint in endpoints.items()]
    app = make_app(routes, not_found=not_found, not_loopback=not_loopback, headers=_HEADERS)
    return GZipMiddleware(app, minimum_size=2_000, compresslevel=1)
