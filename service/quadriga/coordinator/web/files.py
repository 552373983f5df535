"""The page's own files. They are the same for everyone and say nothing about the cluster."""

from http import HTTPStatus
from pathlib import Path

from quadriga.coordinator.web.site import Site
from quadriga.wire.transport.http_server import Request, Response

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}

PATHS = {"/": _FOLDER / "index.html"} | {
    f"/static/{file.relative_to(_FOLDER).as_posix()}": file
    for file in sorted(_FOLDER.rglob("*"))
    if file.suffix in _TYPES and file.name != "index.html"
}


def page(site: Site, request: Request) -> Response:
    file = PATHS[request.path]
    return Response(HTTPStatus.OK, file.read_bytes(), _TYPES[file.suffix])
