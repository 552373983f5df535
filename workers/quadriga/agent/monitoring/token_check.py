"""Checks a scraper's token with the coordinator, so that a worker holds no list of tokens."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, cast

import grpc
from starlette.exceptions import HTTPException

from quadriga.v1.access_service_pb2 import WhoAmIRequest
from quadriga.v1.access_service_pb2_grpc import AccessServiceStub
from quadriga.wire.security.credentials import Credentials
from quadriga.wire.security.tokens import Role, has_token_shape, token_hash
from quadriga.wire.transport.channels import open_aio_channel

if TYPE_CHECKING:
    from quadriga.v1.access_service_pb2_grpc import AccessServiceAsyncStub

CACHE_SECONDS = 5.0
CALL_TIMEOUT_SECONDS = 2.0


class TokenChecker:
    def __init__(
        self, coordinator: Callable[[], str], ca: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._coordinator, self._ca, self._clock = coordinator, ca, clock
        # When the coordinator last confirmed each valid token, by the token's hash.
        self._confirmed: dict[str, float] = {}

    async def require_viewer(self, token: str) -> None:
        """Raises HTTPException unless the token's role includes that of a viewer."""
        if not has_token_shape(token):
            raise HTTPException(
                HTTPStatus.UNAUTHORIZED, "Send a viewer's token as `Authorization: Bearer TOKEN`."
            )
        sha256, now = token_hash(token), self._clock()
        if sha256 in self._confirmed and now - self._confirmed[sha256] < CACHE_SECONDS:
            return
        try:
            role = await self._role_of(token)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                self._confirmed.pop(sha256, None)
                raise HTTPException(HTTPStatus.UNAUTHORIZED, str(error.details())) from None
            # A worker's metrics matter most while it is cut off, so the last answer stands.
            if sha256 in self._confirmed:
                return
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE, "No coordinator answers to check this token."
            ) from None
        if not any(known == role and known.includes(Role.VIEWER) for known in Role):
            raise HTTPException(HTTPStatus.FORBIDDEN, "This needs the role viewer, user or admin.")
        self._confirmed[sha256] = now

    async def _role_of(self, token: str) -> str:
        async with open_aio_channel(self._coordinator(), Credentials(token, self._ca)) as channel:
            stub = cast("AccessServiceAsyncStub", AccessServiceStub(channel))
            return (await stub.WhoAmI(WhoAmIRequest(), timeout=CALL_TIMEOUT_SECONDS)).token.role
