"""Exports a worker's Prometheus series."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator

import psutil
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from quadriga.agent.agent import Agent
from quadriga.agent.attempts.actions import Stage, busy_devices
from quadriga.agent.monitoring.device_series import Sample, device_families, memory_samples
from quadriga.wire.errors import InputError
from quadriga.wire.transport.channels import join_address
from quadriga.wire.transport.http_port import AsgiApp, listen, serve_in_background

log = logging.getLogger(__name__)


class AgentSnapshot:
    """Copies the agent's state on its event loop, and is a Prometheus collector for that copy."""

    def __init__(self, agent: Agent, read_gpus: Callable[[], list[Sample]]) -> None:
        self._worker_id, self._read_gpus = agent.info.id, read_gpus
        self._families = list(_worker_families(agent))
        self._memory, self._jobs = agent.device_memory, busy_devices(agent.states)

    def collect(self) -> list[Metric]:
        # Reading the GPUs may block, so the scrape's thread does it and not the event loop.
        samples = [*memory_samples(self._memory), *self._read_gpus()]
        return [*self._families, *device_families(samples, self._worker_id, self._jobs)]


def _worker_families(agent: Agent) -> Iterator[Metric]:
    info, has_gap = agent.info, bool(agent.info.confinement_gap)
    identity = GaugeMetricFamily(
        "quadriga_worker_info",
        "Always 1; the labels describe the worker.",
        labels=["worker_id", "platform", "device_kind", "jax_version"],
    )
    identity.add_metric([info.id, info.platform, info.device_kind, info.jax_version], 1)
    yield identity
    for name, meaning, value in (
        ("devices", "Devices that the worker offers.", info.device_count),
        ("busy_devices", "Devices that a trainer holds.", len(busy_devices(agent.states))),
        ("coordinator_connected", "1 if the last call was answered.", agent.client.is_connected),
        ("confines", "1 if trainers are confined with Landlock.", info.confines),
        ("confinement_gap", "1 if a secured worker confines in part or not.", has_gap),
        ("draining", "1 while the worker shuts down.", agent.is_draining),
        ("spare_trainers", "Trainer processes that wait for a job.", agent.worker.spare.is_waiting),
        ("unsent_events", "Events that wait for the coordinator.", agent.unsent_events),
        ("start_time_seconds", "Unix time of the agent's start.", psutil.Process().create_time()),
    ):
        yield GaugeMetricFamily(f"quadriga_worker_{name}", meaning, value=value)
    stages = Counter(state.stage for state in agent.states.values())
    trainers = GaugeMetricFamily(
        "quadriga_worker_trainers", "Trainers, by stage.", labels=["stage"]
    )
    for stage in Stage:
        if stage != Stage.GONE:
            trainers.add_metric([stage.value], stages[stage])
    yield trainers


def _open_gpu_sensors() -> Callable[[], list[Sample]]:
    """Returns a reader of the GPUs' sensors. A worker that cannot open them still trains."""
    try:
        from quadriga.agent.monitoring.nvml import Gpus

        return Gpus().read
    except (ImportError, OSError) as error:
        log.warning(
            "No GPU utilisation, temperature or power in /metrics (%s). They need the cuda12 or "
            "cuda13 extra, and in a container the driver's `utility` capability.",
            error,
        )
        return list


def start_exporter(agent: Agent, host: str, port: int) -> int:
    """Returns the port. Call it on the agent's event loop. Raises InputError."""
    agent_loop, security = asyncio.get_running_loop(), agent.worker.settings.security
    read_gpus = _open_gpu_sensors() if agent.info.platform == "gpu" else list

    def load_app() -> AsgiApp:
        from quadriga.agent.monitoring.routes import worker_app  # It loads Starlette.

        return worker_app(agent_loop, host, lambda: AgentSnapshot(agent, read_gpus), agent.worker)

    try:
        listener = listen(host, port)
    except OSError as error:
        raise InputError(
            f"Cannot serve on {join_address(host, port)}: {error.strerror}. Pass another --http."
        ) from None
    serve_in_background(listener, load_app, security.certificate.for_http if security else None)
    return int(listener.getsockname()[1])
