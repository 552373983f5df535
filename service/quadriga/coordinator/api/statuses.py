"""Turns a handler's errors into gRPC statuses (AIP 193), and measures each call's duration."""

import contextvars
import functools
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from quadriga.coordinator.access.authorizer import ForbiddenError, UnauthenticatedError
from quadriga.coordinator.leader import UnavailableError
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.wire.errors import InputError

Context = grpc.aio.ServicerContext[Any, Any]

# A status travels in a header, and gRPC drops headers above 8 KiB.
MAX_ERROR_BYTES = 1_000

_clock_start = contextvars.ContextVar[float]("clock_start")


class StatusError(Exception):
    """Ends a call with `code`. `reason` is a constant for programs, and `message` is for people."""

    def __init__(self, code: grpc.StatusCode, reason: str, message: str) -> None:
        super().__init__(message)
        self.code, self.reason = code, reason


class PreconditionError(StatusError):
    """The request is well formed, and the present state does not allow it."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(grpc.StatusCode.FAILED_PRECONDITION, reason, message)


_STATUSES: dict[type[Exception], tuple[grpc.StatusCode, str]] = {
    InputError: (grpc.StatusCode.INVALID_ARGUMENT, "BAD_INPUT"),
    UnauthenticatedError: (grpc.StatusCode.UNAUTHENTICATED, "BAD_TOKEN"),
    ForbiddenError: (grpc.StatusCode.PERMISSION_DENIED, "FORBIDDEN"),
    UnavailableError: (grpc.StatusCode.UNAVAILABLE, "NOT_LEADING"),
}
_EXPECTED_ERRORS: tuple[type[Exception], ...] = (StatusError, *_STATUSES)


def restart_clock() -> None:
    """Leaves the time so far out of this call's measured duration."""
    _clock_start.set(time.perf_counter())


def with_statuses(handler: Any, path: str, timings: Timings) -> Any:
    """Returns a handler that aborts with a status on an expected error, and times unary calls."""
    method = path.rpartition("/")[2]

    def observe(code: grpc.StatusCode) -> None:
        timings.rpc.labels(method, code.name).observe(time.perf_counter() - _clock_start.get())

    async def unary(behaviour: Any, request: Any, context: Context) -> Any:
        restart_clock()
        try:
            response = await behaviour(request, context)
        except _EXPECTED_ERRORS as error:
            observe(_as_status_error(error).code)
            await abort(context, error)
        observe(grpc.StatusCode.OK)
        return response

    async def streaming(behaviour: Any, request: Any, context: Context) -> AsyncIterator[Any]:
        try:
            async for response in behaviour(request, context):
                yield response
        except _EXPECTED_ERRORS as error:
            await abort(context, error)

    return wrap_handler(handler, unary, streaming)


def wrap_handler(handler: Any, unary: Callable[..., Any], streaming: Callable[..., Any]) -> Any:
    """Calls `unary` or `streaming` in place of the handler's function, which is passed first."""
    requests = "stream" if handler.request_streaming else "unary"
    responses, wrapper = ("stream", streaming) if handler.response_streaming else ("unary", unary)
    field = f"{requests}_{responses}"
    return handler._replace(**{field: functools.partial(wrapper, getattr(handler, field))})


def _as_status_error(error: Exception) -> StatusError:
    if isinstance(error, StatusError):
        return error
    code, reason = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return StatusError(code, reason, str(error))


async def abort(context: Context, error: Exception) -> NoReturn:
    refusal = _as_status_error(error)
    message = str(refusal).encode(errors="replace")[:MAX_ERROR_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=refusal.code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=refusal.reason, domain="quadriga"))
    await context.abort(*rpc_status.to_status(status))
