"""Serves the worker's /metrics and /healthz."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus

import psutil
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from quadriga.agent.attempts.actions import Key, Local, Stage, busy_devices, device_jobs
from quadriga.agent.monitoring.device_series import Reading, device_families, memory_readings
from quadriga.agent.monitoring.viewers import Viewers
from quadriga.agent.security import Security
from quadriga.v1.trainer_pb2 import DeviceMemory
from quadriga.v1.worker_pb2 import WorkerInfo
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import is_loopback, join_address
from quadriga.wire.transport.http_server import (
    PROMETHEUS_TEXT,
    HttpServer,
    Request,
    Response,
    text_response,
)

ANSWER_SECONDS = 5.0
# Each path, and whether a secured worker wants a viewer's token for it.
ROUTES = {"/metrics": True, "/healthz": False}


@dataclass(kw_only=True, eq=False)
class Status:
    """The agent at one moment, as a Prometheus collector."""

    info: WorkerInfo
    trainers: dict[Key, Local]
    is_connected: bool
    is_draining: bool
    has_spare: bool
    unsent_events: int
    device_memory: dict[int, DeviceMemory]
    # It may block, so it is called by the scrape's thread and not by the event loop.
    read_gpus: Callable[[], list[Reading]]

    def collect(self) -> Iterator[Metric]:
        info, start_time = self.info, psutil.Process().create_time()
        identity = GaugeMetricFamily(
            "quadriga_worker_info",
            "Always 1; the labels describe the worker.",
            labels=["worker_id", "platform", "device_kind", "jax_version"],
        )
        identity.add_metric([info.id, info.platform, info.device_kind, info.jax_version], 1)
        yield identity
        for name, meaning, value in (
            ("devices", "Devices that the worker offers.", info.device_count),
            ("busy_devices", "Devices that a trainer holds.", len(busy_devices(self.trainers))),
            ("coordinator_connected", "1 if the last call was answered.", self.is_connected),
            ("draining", "1 while the worker shuts down.", self.is_draining),
            ("spare_trainers", "Trainer processes that wait for a job.", self.has_spare),
            ("unsent_events", "Events that wait for the coordinator.", self.unsent_events),
            ("start_time_seconds", "Unix time of the agent's start.", start_time),
        ):
            yield GaugeMetricFamily(f"quadriga_worker_{name}", meaning, value=value)
        stages = Counter(trainer.stage for trainer in self.trainers.values())
        trainers = GaugeMetricFamily(
            "quadriga_worker_trainers", "Trainers, by stage.", labels=["stage"]
        )
        for stage in Stage:
            if stage != Stage.GONE:
                trainers.add_metric([stage.value], stages[stage])
        yield trainers
        readings = [*memory_readings(self.device_memory), *self.read_gpus()]
        yield from device_families(readings, info.id, device_jobs(self.trainers))


class Exporter:
    def __init__(
        self,
        host: str,
        port: int,
        status: Callable[[], Status],
        security: Security | None,
        coordinator: Callable[[], str],
    ) -> None:
        """Starts serving. `status` is called on the event loop. Raises InputError."""
        self._loop = asyncio.get_running_loop()
        self._status = status
        self._viewers = Viewers(coordinator, security.credentials.ca) if security else None
        self._trusts_loopback = is_loopback(host) and not security
        tls = security.certificate.for_http if security else None
        try:
            server = HttpServer(host, port, self._answer, tls)
        except OSError as error:
            raise InputError(
                f"Cannot serve on {join_address(host, port)}: {error.strerror}. "
                "Pass another --http."
            ) from None
        self.server_port = server.port
        server.start()

    def _answer(self, request: Request) -> Response:
        if self._trusts_loopback and not request.names_loopback:
            return text_response(
                HTTPStatus.FORBIDDEN,
                "This worker has no --credentials, so it answers only as localhost or 127.0.0.1.",
            )
        if request.path not in ROUTES:
            return text_response(HTTPStatus.NOT_FOUND, "Try /metrics or /healthz.")
        try:
            if refusal := self._refusal(request):
                return refusal
            status = self._read_status()
        except TimeoutError:
            return text_response(HTTPStatus.SERVICE_UNAVAILABLE, "The agent does not respond.")
        if request.path == "/healthz":
            return text_response(HTTPStatus.OK, "ok")
        registry = CollectorRegistry()
        registry.register(status)
        return Response(HTTPStatus.OK, generate_latest(registry), PROMETHEUS_TEXT)

    def _refusal(self, request: Request) -> Response | None:
        if not self._viewers or not ROUTES[request.path]:
            return None
        asking = self._viewers.refusal(request.token)
        return asyncio.run_coroutine_threadsafe(asking, self._loop).result(ANSWER_SECONDS)

    def _read_status(self) -> Status:
        """Raises TimeoutError if the event loop is stuck, which is what /healthz is for."""

        async def read() -> Status:
            return self._status()

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(ANSWER_SECONDS)
