"""Every path of the HTTP port, and who may read it."""

import gzip
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from quadriga.coordinator.access import DeniedError, Role
from quadriga.coordinator.access.owner import check_is_owner
from quadriga.coordinator.api.calls import RefusalError
from quadriga.coordinator.leader import UnavailableError
from quadriga.coordinator.web import charts, files, jobs, probes, workers
from quadriga.coordinator.web.site import Site
from quadriga.wire.errors import InputError
from quadriga.wire.transport.http_server import Request, Response, text_response

_HEADERS = {
    # Only the page's own files run, and the browser refuses to parse any text as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_COMPRESS_FROM_BYTES = 2_000


class Route(NamedTuple):
    page: Callable[[Site, Request], Response]
    # What a secured coordinator asks for. None needs no token.
    role: Role | None
    # Whether a private coordinator serves it to other users too: Prometheus runs as one.
    is_for_monitoring: bool = False


ROUTES = {
    "/healthz": Route(probes.alive, None, is_for_monitoring=True),
    "/readyz": Route(probes.leading, None, is_for_monitoring=True),
    "/metrics": Route(probes.metrics, Role.VIEWER, is_for_monitoring=True),
    "/discovery/workers": Route(probes.worker_targets, Role.VIEWER, is_for_monitoring=True),
    "/api/jobs": Route(jobs.listing, Role.VIEWER),
    "/api/job": Route(jobs.one, Role.VIEWER),
    "/api/log": Route(jobs.log, Role.VIEWER),
    "/api/curves": Route(charts.curves, Role.VIEWER),
    "/api/layers": Route(charts.layers, Role.VIEWER),
    "/api/workers": Route(workers.listing, Role.VIEWER),
    **dict.fromkeys(files.PATHS, Route(files.page, None)),
}


def answer(site: Site, request: Request) -> Response:
    response = _dispatch(site, request)
    body, headers = response.body, {**_HEADERS, **response.headers}
    if len(body) >= _COMPRESS_FROM_BYTES and "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=1), "gzip"
    return response._replace(body=body, headers=headers)


def _dispatch(site: Site, request: Request) -> Response:
    if site.trusts_loopback and not request.names_loopback:
        return text_response(
            HTTPStatus.FORBIDDEN,
            "This coordinator has no --credentials, so it answers only as localhost or 127.0.0.1.",
        )
    if not (route := ROUTES.get(request.path)):
        return text_response(HTTPStatus.NOT_FOUND, "Try /, /metrics, /healthz or /readyz.")
    try:
        if site.is_private and not route.is_for_monitoring:
            check_is_owner(request.caller, request.server)
        if route.role:
            site.election.gate.admit(request.token, route.role)
        return route.page(site, request)
    except DeniedError as error:
        return text_response(error.http_status, str(error))
    except InputError as error:
        return text_response(HTTPStatus.BAD_REQUEST, str(error))
    except RefusalError as error:  # A read is refused only for what does not exist.
        return text_response(HTTPStatus.NOT_FOUND, str(error))
    except UnavailableError as error:
        return text_response(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
