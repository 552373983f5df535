"""Calls whichever of several coordinators is serving, and tries again when it goes away."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

import grpc
from grpc import StatusCode

from quadriga.client.errors import (
    AccessError,
    CoordinatorError,
    NotFoundError,
    StateError,
    UnreachableError,
    UnsupportedError,
)
from quadriga.v1.access_service_pb2 import WhoAmIRequest
from quadriga.v1.access_service_pb2_grpc import AccessServiceStub
from quadriga.v1.job_service_pb2 import ListWorkersRequest
from quadriga.v1.job_service_pb2_grpc import JobServiceStub
from quadriga.v1.sweep_service_pb2_grpc import SweepServiceStub
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import Credentials
from quadriga.wire.security.local_users import Listener, numeric_hosts, who_listens
from quadriga.wire.transport.channels import is_loopback, open_channel, split_address, uses_tls
from quadriga.wire.transport.tls_faults import find_tls_fault

_CALL_TIMEOUT_SECONDS = 60.0
_PROBE_TIMEOUT_SECONDS = 3.0
_FIRST_CONTACT_SECONDS = 1.0
_TAKEOVER_SECONDS = 10.0
_PAUSE_SECONDS = 0.1

_TRANSIENT = {StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED}
_ERRORS: dict[StatusCode, type[Exception]] = {
    StatusCode.INVALID_ARGUMENT: InputError,
    StatusCode.OUT_OF_RANGE: InputError,
    StatusCode.ALREADY_EXISTS: InputError,
    StatusCode.NOT_FOUND: NotFoundError,
    StatusCode.FAILED_PRECONDITION: StateError,
    StatusCode.UNAUTHENTICATED: AccessError,
    StatusCode.PERMISSION_DENIED: AccessError,
}

log = logging.getLogger(__name__)


class _PageRequest(Protocol):
    page_token: str


class _Page(Protocol):
    next_page_token: str


T = TypeVar("T")
Request = TypeVar("Request")
PageRequest = TypeVar("PageRequest", bound=_PageRequest)
Page = TypeVar("Page", bound=_Page)


class Stub(JobServiceStub):
    def __init__(self, address: str, channel: grpc.Channel) -> None:
        super().__init__(channel)
        self.address = address
        self.access = AccessServiceStub(channel)
        self.sweeps = SweepServiceStub(channel)


class Connection:
    """Retries each request through a failover, so every request must be safe to repeat."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        outage_seconds: float,
        *,
        is_default: bool = False,
    ) -> None:
        """With `is_default` the user named no address, so only their own coordinator will do."""
        self._must_be_own = [a for a in addresses if is_default and not uses_tls(a, credentials)]
        self._channels = {address: open_channel(address, credentials) for address in addresses}
        self._credentials = credentials
        self._outage_seconds = outage_seconds
        self._serving: Stub | None = None
        self._has_answered = self._has_timed_out = False
        # For each address, the reason that its coordinator gave for being unavailable.
        self._unavailable_reasons: dict[str, str] = {}
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels.values():
            channel.close()

    def call(self, request: Callable[[Stub], T]) -> T:
        (response,) = self.stream(lambda stub: [request(stub)], through_outage=False)
        return response

    def ask(
        self,
        method: Callable[[Stub], "grpc.UnaryUnaryMultiCallable[Request, T]"],
        request: Request,
        timeout_seconds: float = _CALL_TIMEOUT_SECONDS,
    ) -> T:
        """Makes a call with one request and one response."""
        return self.call(lambda stub: method(stub)(request, timeout=timeout_seconds))

    def pages(
        self,
        method: Callable[[Stub], "grpc.UnaryUnaryMultiCallable[PageRequest, Page]"],
        request: PageRequest,
    ) -> Iterator[Page]:
        """Yields the pages of a list call, fetching each when it is needed."""
        while True:
            page = self.ask(method, request)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def stream(
        self,
        request: Callable[[Stub], Iterable[T]],
        *,
        through_outage: bool,
        deadline: float = math.inf,
    ) -> Iterator[T]:
        """Makes the request again whenever its stream breaks, until the monotonic `deadline`.

        Raises TimeoutError then. Without `through_outage`, it waits only as long as a failover.
        """
        silent_since: float | None = None
        logged_reason = ""
        while not self._closed.is_set():
            started = time.monotonic()
            stub = (self._serving or self._find_serving()) if self._may_call() else None
            if stub:
                try:
                    for response in request(stub):
                        silent_since = None
                        yield response
                    return
                except grpc.RpcError as error:
                    if error.code() is StatusCode.UNIMPLEMENTED:
                        raise UnsupportedError(
                            f"The coordinator at {stub.address} is too old for this. Upgrade it."
                        ) from None
                    if error.code() not in _TRANSIENT:
                        raise _ERRORS.get(error.code(), CoordinatorError)(error.details()) from None
                    self._serving = None
                    self._record_reason(stub.address, error)
                    if through_outage and time.monotonic() - started > _PROBE_TIMEOUT_SECONDS:
                        silent_since = None  # The stream was healthy, only idle.
            if time.monotonic() >= deadline:
                raise TimeoutError
            if silent_since is None:
                silent_since = time.monotonic() if stub else started
                reason = self._explanation()
                is_news = not reason or reason != logged_reason
                if through_outage and self._has_answered and is_news and not self._closed.is_set():
                    logged_reason = reason
                    what = reason or "The coordinator is away."
                    log.info("%s Waiting for it; training goes on.", what)
            if time.monotonic() - silent_since >= self._retry_seconds(through_outage):
                raise UnreachableError(
                    self._explanation()
                    or find_tls_fault(self._channels, self._credentials)
                    or f"No coordinator answers at {' or '.join(self._channels)}. Start one with "
                    "`quadriga coordinator`, or name another with --coordinator or "
                    "QUADRIGA_COORDINATOR."
                )
            self._closed.wait(_PAUSE_SECONDS)
        raise CoordinatorError("The client is closed.")

    def is_callers_job(self, job_user: str | None, create_time: float) -> bool:
        """Tells whether the job with this user and time is known to have come from this caller."""
        address, caller = self.call(
            lambda stub: (
                stub.address,
                stub.access.WhoAmI(WhoAmIRequest(), timeout=_CALL_TIMEOUT_SECONDS),
            )
        )
        is_secured, is_private = (
            uses_tls(address, self._credentials),
            caller.HasField("private_since"),
        )
        if is_secured and not is_private:
            return bool(job_user) and job_user == caller.token.name
        if job_user or not is_private or not (is_secured or _is_own_server(address)):
            return False
        return create_time >= caller.private_since.ToMicroseconds() / 1e6

    def _may_call(self) -> bool:
        """Checks who holds the default port. A stranger would be sent the job's files and `env`."""
        for address in self._must_be_own:
            listener = who_listens(*split_address(address))
            if listener is Listener.STRANGER:
                raise AccessError(
                    find_tls_fault([address], self._credentials)
                    or f"Another user of this machine listens at {address}, so nothing was sent. "
                    "Name the coordinator that you mean with --coordinator or "
                    "QUADRIGA_COORDINATOR. Users share one through `quadriga secure`."
                )
            if listener is Listener.NOBODY:
                self._unavailable_reasons.pop(address, None)
                return False
        return True

    def _record_reason(self, address: str, error: grpc.RpcError) -> None:
        """Keeps the reason if the coordinator itself gave one: gRPC's failures have no details."""
        from grpc_status import rpc_status  # Slow to load, and most commands meet no failure.

        self._unavailable_reasons.pop(address, None)
        # A status that contradicts its details, as after a proxy rewrote it, is a ValueError.
        with suppress(ValueError):
            if status := rpc_status.from_call(error):
                self._unavailable_reasons[address] = status.message

    def _explanation(self) -> str:
        return " ".join(
            f"The coordinator at {address} cannot serve. {reason.rstrip('.')}."
            for address, reason in sorted(self._unavailable_reasons.items())
        )

    def _retry_seconds(self, through_outage: bool) -> float:
        # An address that has only ever refused is probably wrong, and one that timed out is busy.
        if not self._has_answered:
            is_likely_wrong = len(self._channels) == 1 and not self._has_timed_out
            return _FIRST_CONTACT_SECONDS if is_likely_wrong else _TAKEOVER_SECONDS
        return min(self._outage_seconds, math.inf if through_outage else _TAKEOVER_SECONDS)

    def _find_serving(self) -> Stub | None:
        """Probes each address with a short deadline, so a silent host delays no real request."""
        for address, channel in self._channels.items():
            stub = Stub(address, channel)
            try:
                stub.ListWorkers(ListWorkersRequest(page_size=1), timeout=_PROBE_TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                self._has_timed_out |= error.code() is StatusCode.DEADLINE_EXCEEDED
                if error.code() in _TRANSIENT or error.code() is StatusCode.UNIMPLEMENTED:
                    self._record_reason(address, error)
                    continue
            self._serving, self._has_answered = stub, True
            return stub
        return None


def _is_own_server(address: str) -> bool:
    host, port = split_address(address)
    if not is_loopback(host):
        return False
    listeners = {who_listens(numeric, port) for numeric in numeric_hosts(host)}
    return listeners - {Listener.NOBODY} == {Listener.TRUSTED}
