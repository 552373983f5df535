"""Passes a page's request on to a secured coordinator, with a token that the browser lacks."""

import http.client
import ssl
from contextlib import closing

from starlette.requests import Request
from starlette.responses import Response

from quadriga.coordinator.leader import UnavailableError
from quadriga.wire.security.credentials import Credentials
from quadriga.wire.transport.channels import split_address

_TIMEOUT_SECONDS = 30.0


def forward(request: Request, address: str, credentials: Credentials) -> Response:
    """Raises UnavailableError."""
    if not address:
        raise UnavailableError("The run in this home is starting.")
    tls = ssl.create_default_context(cadata=credentials.ca)
    host, port = split_address(address)
    connection = http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_SECONDS, context=tls)
    try:
        with closing(connection):
            target = f"{request.url.path}?{request.url.query}"
            connection.request(
                "GET", target, headers={"Authorization": f"Bearer {credentials.token}"}
            )
            answer = connection.getresponse()
            return Response(
                answer.read(), answer.status, media_type=answer.getheader("Content-Type")
            )
    except (OSError, http.client.HTTPException) as error:
        raise UnavailableError(f"The run at {address} does not answer: {error}.") from None
