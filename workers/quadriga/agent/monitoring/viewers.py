"""Checks a scraper's token with the coordinator, so that a worker holds no list of tokens."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, cast

import grpc

from quadriga.v1.access_service_pb2 import WhoAmIRequest
from quadriga.v1.access_service_pb2_grpc import AccessServiceStub
from quadriga.wire.security.credentials import Credentials
from quadriga.wire.security.tokens import Role, has_token_shape, token_hash
from quadriga.wire.transport.channels import open_aio_channel
from quadriga.wire.transport.http_server import Response, text_response

if TYPE_CHECKING:
    from quadriga.v1.access_service_pb2_grpc import AccessServiceAsyncStub

CACHE_SECONDS = 5.0
ASK_SECONDS = 2.0


class Viewers:
    def __init__(
        self, coordinator: Callable[[], str], ca: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._coordinator, self._ca, self._clock = coordinator, ca, clock
        # When each good token, by its hash, was last confirmed.
        self._confirmed: dict[str, float] = {}

    async def refusal(self, token: str) -> Response | None:
        """None if the token's holder may look."""
        if not has_token_shape(token):
            return text_response(
                HTTPStatus.UNAUTHORIZED, "Send a viewer's token as `Authorization: Bearer TOKEN`."
            )
        sha256, now = token_hash(token), self._clock()
        if sha256 in self._confirmed and now - self._confirmed[sha256] < CACHE_SECONDS:
            return None
        try:
            role = await self._ask(token)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                self._confirmed.pop(sha256, None)
                return text_response(HTTPStatus.UNAUTHORIZED, str(error.details()))
            # A worker's metrics matter most while it is cut off, so the last answer stands.
            if sha256 in self._confirmed:
                return None
            return text_response(
                HTTPStatus.SERVICE_UNAVAILABLE, "No coordinator answers to check this token."
            )
        if not any(known == role and known.includes(Role.VIEWER) for known in Role):
            return text_response(HTTPStatus.FORBIDDEN, "This needs the role viewer, user or admin.")
        self._confirmed[sha256] = now
        return None

    async def _ask(self, token: str) -> str:
        async with open_aio_channel(self._coordinator(), Credentials(token, self._ca)) as channel:
            stub = cast("AccessServiceAsyncStub", AccessServiceStub(channel))
            return (await stub.WhoAmI(WhoAmIRequest(), timeout=ASK_SECONDS)).token.role
