"""Serves the web page of a home from its database, whether or not a run is live in it."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from starlette.requests import Request
from starlette.types import ASGIApp

from quadriga.coordinator.access.owner import check_is_owner
from quadriga.coordinator.store import read_only
from quadriga.coordinator.store.writer import has_writer
from quadriga.coordinator.web import routes
from quadriga.coordinator.web.downsampling import CurveCaches
from quadriga.coordinator.web.forwarding import forward
from quadriga.coordinator.web.stored import StoredContext
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import Credentials
from quadriga.wire.transport.channels import is_loopback, join_address, split_address
from quadriga.wire.transport.http_port import listen, serve_in_background

FindRun = Callable[[], tuple[str, Credentials] | None]


def serve(database: Path, address: str, find_secured_run: FindRun = lambda: None) -> str:
    """Serves in the background, to this user alone, and returns the URL. Raises InputError.

    A secured run may be on another machine, and SQLite's log cannot be read across machines. So
    while there is one, its coordinator is asked in place of the database.
    """
    try:
        host, port = split_address(address)
    except InputError as error:
        raise InputError(f"--http: {error}") from None
    if not is_loopback(host):
        raise InputError(
            f"--http {address} is beyond loopback, and the page is for the home's owner alone. "
            "Use 127.0.0.1, and reach it from elsewhere with `ssh -L`."
        )
    try:
        with nullcontext() if find_secured_run() else read_only.reading(database):
            listener = listen(host, port)
    except read_only.UnreadableError as error:
        raise InputError(f"{error} Give the --home that `quadriga run` printed.") from None
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address}: {error.strerror}. Give another --http, or leave it out "
            "for a free port."
        ) from None
    serve_in_background(listener, lambda: _app(database, find_secured_run), tls=None)
    return f"http://{join_address(host, listener.getsockname()[1])}/"


def _app(database: Path, find_secured_run: FindRun) -> ASGIApp:
    caches = CurveCaches()

    def answer(endpoint: routes.Endpoint, request: Request) -> ASGIApp:
        check_is_owner(request.scope["client"], request.scope["server"])
        # The page's own files load even if the database does not, so that it can say why.
        if request.url.path in routes.FILES:
            return endpoint.page(None, request)
        if run := find_secured_run():
            return forward(request, *run)
        is_live = has_writer(database)
        # Nothing stays open between requests, so the home may be upgraded, moved or deleted.
        with read_only.reading(database) as reader:
            return endpoint.page(StoredContext(reader, database.parent, caches, is_live), request)

    pages = {path: one for path, one in routes.ROUTES.items() if not one.is_for_monitoring}
    not_loopback = "`quadriga ui` answers only as localhost or 127.0.0.1."
    return routes.app_for(pages, answer, not_found="Try /.", not_loopback=not_loopback)
