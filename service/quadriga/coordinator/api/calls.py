"""What every call gets: errors as statuses (AIP 193), and a measured duration."""

import contextvars
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from quadriga.coordinator.access import DeniedError, ForbiddenError, UnauthenticatedError
from quadriga.coordinator.leader import UnavailableError
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.wire.errors import InputError

Context = grpc.aio.ServicerContext[Any, Any]

# A status travels in a header, and gRPC drops headers above 8 KiB.
MAX_ERROR_BYTES = 1_000

_clock_start = contextvars.ContextVar[float]("clock_start")


class RefusalError(Exception):
    """`reason` is a constant for programs, and `message` a sentence for a person."""

    def __init__(self, code: grpc.StatusCode, reason: str, message: str) -> None:
        super().__init__(message)
        self.code, self.reason = code, reason


_REFUSALS = (RefusalError, InputError, UnavailableError, DeniedError)


def restart_clock() -> None:
    """Leaves the time so far out of this call's duration."""
    _clock_start.set(time.perf_counter())


class CallInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._handlers: dict[str, Any] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        if path not in self._handlers:
            handler = await continuation(handler_call_details)
            if not handler or not path.startswith("/quadriga."):
                return handler
            timed = functools.partial(self._timed, method=path.rpartition("/")[2])
            self._handlers[path] = replace_behaviour(handler, timed, _streaming)
        return self._handlers[path]

    def _timed(self, behaviour: Callable[..., Awaitable[Any]], method: str) -> Any:
        async def call(request: Any, context: Context) -> Any:
            restart_clock()
            try:
                response = await behaviour(request, context)
            except _REFUSALS as error:
                self._observe(method, _as_refusal(error).code)
                await abort(context, error)
            self._observe(method, grpc.StatusCode.OK)
            return response

        return call

    def _observe(self, method: str, code: grpc.StatusCode) -> None:
        seconds = time.perf_counter() - _clock_start.get()
        self._timings.rpc.labels(method, code.name).observe(seconds)


def replace_behaviour(
    handler: Any, wrap_unary: Callable[[Any], Any], wrap_streaming: Callable[[Any], Any]
) -> Any:
    """The handler with its function wrapped, according to whether it streams responses."""
    kind = "_".join(
        "stream" if streams else "unary"
        for streams in (handler.request_streaming, handler.response_streaming)
    )
    wrap = wrap_streaming if handler.response_streaming else wrap_unary
    return handler._replace(**{kind: wrap(getattr(handler, kind))})


def _streaming(behaviour: Callable[..., AsyncIterator[Any]]) -> Any:
    async def call(request: Any, context: Context) -> AsyncIterator[Any]:
        try:
            async for response in behaviour(request, context):
                yield response
        except _REFUSALS as error:
            await abort(context, error)

    return call


def _as_refusal(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, InputError):
        return RefusalError(grpc.StatusCode.INVALID_ARGUMENT, "BAD_INPUT", str(error))
    if isinstance(error, UnauthenticatedError):
        return RefusalError(grpc.StatusCode.UNAUTHENTICATED, "BAD_TOKEN", str(error))
    if isinstance(error, ForbiddenError):
        return RefusalError(grpc.StatusCode.PERMISSION_DENIED, "FORBIDDEN", str(error))
    return RefusalError(grpc.StatusCode.UNAVAILABLE, "NOT_LEADING", str(error))


async def abort(context: Context, error: Exception) -> NoReturn:
    refusal = _as_refusal(error)
    message = str(refusal).encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=refusal.code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=refusal.reason, domain="quadriga"))
    await context.abort(*rpc_status.to_status(status))
