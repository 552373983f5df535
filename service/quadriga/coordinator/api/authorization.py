"""Authorizes each call before its request is read, and ends it if its token is revoked."""

import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NoReturn

import grpc

from quadriga.coordinator.access.authorizer import (
    Caller,
    DeniedError,
    ForbiddenError,
    UnknownTokenError,
)
from quadriga.coordinator.api.permissions import PUBLIC, REQUIRED_ROLES
from quadriga.coordinator.api.statuses import Context, abort, with_statuses, wrap_handler
from quadriga.coordinator.election import Election
from quadriga.coordinator.leader import UnavailableError
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import bearer_token

# This call is not cut short by a revocation, so an admin can revoke their own token.
_REVOKE_TOKEN = "/quadriga.v1.AccessService/RevokeToken"

_caller = contextvars.ContextVar[Caller]("caller")


def current_caller() -> Caller:
    """Returns who made the call that is being handled."""
    return _caller.get()


class AuthorizationInterceptor(grpc.aio.ServerInterceptor):
    def __init__(
        self, election: Election, timings: Timings, check_peer: Callable[[str], None] | None
    ) -> None:
        """A private coordinator gives `check_peer`, which raises DeniedError."""
        self._election, self._authorizer = election, election.authorizer
        self._timings, self._check_peer = timings, check_peer
        self._guarded: dict[str, Any] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        handler = await continuation(handler_call_details)
        if not handler or path in PUBLIC:
            return handler
        try:
            _caller.set(self._authorize(handler_call_details))
        except (DeniedError, UnavailableError) as error:
            return _refusing(error)
        if path not in self._guarded:
            if path.startswith("/quadriga."):
                handler = with_statuses(handler, path, self._timings)
            self._guarded[path] = self._guard(path, handler)
        return self._guarded[path]

    def _guard(self, path: str, handler: Any) -> Any:
        if self._check_peer:
            return _checking_peer(handler, self._check_peer)
        if self._authorizer.is_open or path == _REVOKE_TOKEN:
            return handler
        return wrap_handler(handler, self._unary, self._streaming)

    def _authorize(self, call: grpc.HandlerCallDetails) -> Caller:
        if not (roles := REQUIRED_ROLES.get(call.method)):
            raise ForbiddenError(f"{call.method} has no rule in the coordinator's permissions.py.")
        header = str(dict(call.invocation_metadata or ()).get("authorization", ""))
        try:
            return self._authorizer.authorize(bearer_token(header), *roles)
        except UnknownTokenError:
            self._election.require_leader()  # A standby may not know a new token yet.
            raise

    async def _unary(self, behaviour: Any, request: Any, context: Context) -> Any:
        try:
            async with self._authorizer.until_revoked(current_caller()):
                return await behaviour(request, context)
        except DeniedError as error:
            await abort(context, error)

    async def _streaming(
        self, behaviour: Any, request: Any, context: Context
    ) -> AsyncIterator[Any]:
        try:
            async with aclosing(behaviour(request, context)) as responses:
                while True:
                    # The yield stays outside, or the interruption would land in gRPC's own code.
                    async with self._authorizer.until_revoked(current_caller()):
                        response = await anext(responses, None)
                    if response is None:
                        return
                    yield response
        except DeniedError as error:
            await abort(context, error)


def _checking_peer(handler: Any, check_peer: Callable[[str], None]) -> Any:
    """Checks the peer before the request is read, by taking every request as a stream.

    gRPC tells only a handler its peer. The order matters: a request that can still be read came
    over the connection that was checked, and not over an earlier one from the same port.
    """
    behaviour = (
        handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
    )

    async def authorize(requests: Any, context: Context) -> Any:
        try:
            check_peer(context.peer())
        except DeniedError as error:
            await abort(context, error)
        if handler.request_streaming:
            return requests
        if (request := await context.read()) is grpc.aio.EOF:
            await abort(context, InputError("The call ended before its request."))
        return request

    async def unary(requests: Any, context: Context) -> Any:
        return await behaviour(await authorize(requests, context), context)

    async def streaming(requests: Any, context: Context) -> AsyncIterator[Any]:
        async with aclosing(behaviour(await authorize(requests, context), context)) as sent:
            async for response in sent:
                yield response

    codecs = handler.request_deserializer, handler.response_serializer
    if handler.response_streaming:
        return grpc.stream_stream_rpc_method_handler(streaming, *codecs)
    return grpc.stream_unary_rpc_method_handler(unary, *codecs)


def _refusing(error: Exception) -> Any:
    """Returns a handler that refuses a call of any kind, without reading what the caller sends."""

    async def refuse(_requests: Any, context: Context) -> NoReturn:
        await abort(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)
