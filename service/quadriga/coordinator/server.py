"""Puts a coordinator together and runs it until it is told to stop."""

import asyncio
import functools
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, cast

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from quadriga.coordinator.access import owner
from quadriga.coordinator.api.access_service import AccessService
from quadriga.coordinator.api.agent_service import PROBE, AgentService
from quadriga.coordinator.api.authorization import AuthorizationInterceptor
from quadriga.coordinator.api.job_service import JobService
from quadriga.coordinator.api.sweep_service import SweepService
from quadriga.coordinator.election import Election
from quadriga.coordinator.monitoring.timings import Timings
from quadriga.coordinator.python_gc import start_periodic_gc
from quadriga.coordinator.settings import Security, Settings, clients_reach
from quadriga.coordinator.store.engine import explaining_storage_errors
from quadriga.coordinator.web.open_pages import OpenPages
from quadriga.v1.access_service_pb2_grpc import add_AccessServiceServicer_to_server
from quadriga.v1.agent_service_pb2_grpc import AgentServiceStub, add_AgentServiceServicer_to_server
from quadriga.v1.job_service_pb2_grpc import add_JobServiceServicer_to_server
from quadriga.v1.sweep_service_pb2_grpc import add_SweepServiceServicer_to_server
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import NO_CREDENTIALS, Credentials
from quadriga.wire.security.local_users import numeric_hosts
from quadriga.wire.transport.channels import SERVER_OPTIONS, join_address, open_aio_channel
from quadriga.wire.transport.http_port import AsgiApp, listen, serve_in_background

if TYPE_CHECKING:
    from quadriga.v1.agent_service_pb2_grpc import AgentServiceAsyncStub

SERVICES = (
    "quadriga.v1.JobService",
    "quadriga.v1.SweepService",
    "quadriga.v1.AgentService",
    "quadriga.v1.AccessService",
)
SHUTDOWN_SECONDS = 3.0
SELF_CALL_SECONDS = 10.0

# gRPC sheds calls once 1,000 wait to be accepted, and after a takeover every agent calls at once.
_BURST_OPTIONS = (
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}

log = logging.getLogger(__name__)


def run(
    settings: Settings, on_serving: Callable[[dict[str, str]], None], open_pages: OpenPages | None
) -> None:
    """Serves until SIGTERM or SIGINT, and passes the bound addresses to `on_serving`.

    Raises InputError if the coordinator cannot have its ports or its database.
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("quadriga").setLevel(logging.INFO)
    _tune_process()
    if database := settings.sqlite_file:
        with explaining_storage_errors(database):
            owner.make_database_private(database)
    asyncio.run(_serve(settings, on_serving, open_pages))


async def _serve(
    settings: Settings, on_serving: Callable[[dict[str, str]], None], open_pages: OpenPages | None
) -> None:
    start_periodic_gc()
    loop, timings = asyncio.get_running_loop(), Timings()
    health_service = health.aio.HealthServicer()

    async def announce(is_leading: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *SERVICES):
            await health_service.set(name, statuses.SERVING if is_leading else statuses.NOT_SERVING)

    def check_peer(peer: str) -> None:
        owner.check_peer_is_owner(peer, settings.listen[0], grpc_port)

    def load_app() -> AsgiApp:
        from quadriga.coordinator.web import context, routes  # They load Starlette.

        return routes.coordinator_app(
            context.CoordinatorContext(election, timings, settings, loop, open_pages)
        )

    election = Election(settings, timings, announce)
    peer_check = check_peer if settings.is_private else None
    server = grpc.aio.server(
        interceptors=[AuthorizationInterceptor(election, timings, peer_check)],
        options=(*SERVER_OPTIONS, *_BURST_OPTIONS),
    )
    add_AgentServiceServicer_to_server(AgentService(election, settings), server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    reflection.enable_server_reflection(
        (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    security = settings.security
    grpc_port = _bind_grpc(server, *settings.listen, security)
    own_address = join_address(_LOOPBACK_OF.get(settings.listen[0], settings.listen[0]), grpc_port)
    own = Credentials(election.authorizer.own_token, security.ca) if security else NO_CREDENTIALS
    call_self = functools.partial(_call_self, own_address, own)
    with _explaining_bind_errors("--http", *settings.http):
        listener = listen(*settings.http)
    http_address = join_address(settings.http[0], listener.getsockname()[1])
    url = f"{'https' if security else 'http'}://{http_address}/"
    # The owner of a personal coordinator sees its page through `quadriga ui`, which has the token.
    is_linked = clients_reach(settings.http[0], settings.listen[0]) and not settings.is_personal
    url_for_clients = url if is_linked else ""
    add_JobServiceServicer_to_server(JobService(election, settings, url_for_clients), server)
    add_SweepServiceServicer_to_server(SweepService(election, settings, url_for_clients), server)
    # Lead before serving, so that whoever has seen the addresses finds a ready coordinator.
    await election.try_to_lead()
    # Only now is it certain that no other coordinator serves this SQLite database.
    access_service = AccessService(election, _record_privacy(settings))
    add_AccessServiceServicer_to_server(access_service, server)
    leading = asyncio.create_task(election.run(call_self))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, leading.cancel)
    await server.start()
    serve_in_background(listener, load_app, security.certificate.for_http if security else None)
    addresses = {"grpc": join_address(settings.listen[0], grpc_port), "http": http_address}
    log.info("Serving gRPC on %s, the web page on %s and %smetrics", addresses["grpc"], url, url)
    on_serving(addresses)
    try:
        with suppress(asyncio.CancelledError):
            await leading
    finally:
        _exit_within(SHUTDOWN_SECONDS, 0 if leading.cancelled() else 1)
        # Leadership has ended, so held calls and streams answer UNAVAILABLE by themselves.
        await server.stop(grace=0.5)


def _record_privacy(settings: Settings) -> float | None:
    """Records whether the coordinator is private, and if it is, returns since when."""
    database = settings.sqlite_file
    if settings.has_one_user:
        return owner.private_since(database)
    if database and not settings.security:
        with explaining_storage_errors(database):
            owner.record_as_open(database)
    return None


async def _call_self(address: str, credentials: Credentials) -> None:
    """Calls this coordinator to measure how long agents queue. gRPC has a queue per method."""
    async with open_aio_channel(address, credentials, certified_name="localhost") as channel:
        with suppress(grpc.RpcError):
            stub = cast("AgentServiceAsyncStub", AgentServiceStub(channel))
            await stub.Reconcile(PROBE, timeout=SELF_CALL_SECONDS)


def _bind_grpc(server: grpc.aio.Server, host: str, port: int, security: Security | None) -> int:
    # Given "localhost", gRPC would settle for either address, and leave the other to a stranger.
    first, *others = numeric_hosts(host)
    for numeric in (first, *filter(_is_own_host, others)):
        with _explaining_bind_errors("--listen", numeric, port):
            # Try the port first: gRPC's error hides the reason, and comes with lines of its log.
            listen(numeric, port).close()
            address = join_address(numeric, port)
            if security:
                port = server.add_secure_port(address, security.certificate.for_grpc)
            else:
                port = server.add_insecure_port(address)
    return port


def _is_own_host(host: str) -> bool:
    """False for ::1 where IPv6 is off, as in many containers."""
    try:
        listen(host, 0).close()
    except OSError:
        return False
    return True


@contextmanager
def _explaining_bind_errors(flag: str, host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot listen on {join_address(host, port)}: {getattr(error, 'strerror', error)}. "
            f"If another coordinator runs there, stop it; otherwise give another {flag}."
        ) from None


def _tune_process() -> None:
    # Each agent is a connection, and the usual soft limit is 1,024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A commit takes the GIL back many times, and by default waits up to 5 ms for each.
    sys.setswitchinterval(0.0005)
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


def _exit_within(seconds: float, status: int) -> None:
    """Bounds the exit: Python joins its threads, and one may be stuck on a frozen database."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
