"""Exports a worker's Prometheus series."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from quadriga.agent.attempts.actions import (
    AttemptKey,
    AttemptState,
    Stage,
    busy_devices,
    device_jobs,
)
from quadriga.agent.monitoring.device_series import Sample, device_families, memory_samples
from quadriga.agent.security import Security
from quadriga.v1.trainer_pb2 import DeviceMemory
from quadriga.v1.worker_pb2 import WorkerInfo
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import join_address
from quadriga.wire.transport.http_port import AsgiApp, listen, serve_in_background


@dataclass(kw_only=True, eq=False)
class AgentSnapshot:
    """Holds the agent's state at one moment, and is a Prometheus collector for it."""

    info: WorkerInfo
    trainers: dict[AttemptKey, AttemptState]
    is_connected: bool
    is_draining: bool
    has_spare: bool
    unsent_events: int
    device_memory: dict[int, DeviceMemory]
    # Reading the GPUs may block, so the scrape's thread does it and not the event loop.
    read_gpus: Callable[[], list[Sample]]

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
        samples = [*memory_samples(self.device_memory), *self.read_gpus()]
        yield from device_families(samples, info.id, device_jobs(self.trainers))


def start_exporter(
    host: str,
    port: int,
    snapshot: Callable[[], AgentSnapshot],
    security: Security | None,
    coordinator: Callable[[], str],
) -> int:
    """Returns the port. `snapshot` is called on the running event loop. Raises InputError."""
    agent_loop = asyncio.get_running_loop()

    def load_app() -> AsgiApp:
        from quadriga.agent.monitoring.routes import worker_app  # It loads Starlette.

        return worker_app(agent_loop, host, snapshot, security, coordinator)

    try:
        listener = listen(host, port)
    except OSError as error:
        raise InputError(
            f"Cannot serve on {join_address(host, port)}: {error.strerror}. Pass another --http."
        ) from None
    serve_in_background(listener, load_app, security.certificate.for_http if security else None)
    return int(listener.getsockname()[1])
