"""Serves the page's static files. They say nothing about the cluster, so they need no token."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from quadriga.coordinator.web.context import PageContext

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

PATHS = {"/": _FOLDER / "index.html"} | {
    f"/static/{file.relative_to(_FOLDER).as_posix()}": file
    for file in sorted(_FOLDER.rglob("*"))
    if file.suffix in _TYPES and file.name != "index.html"
}


def page(file: Path, _context: PageContext, _request: Request) -> Response:
    return Response(file.read_bytes(), media_type=_TYPES[file.suffix])
