"""The Prometheus series that a worker has for each of its devices."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import Metric

from quadriga.v1.trainer_pb2 import DeviceMemory


class Gauge(NamedTuple):
    name: str
    help: str


class Sample(NamedTuple):
    gauge: Gauge
    device: int
    value: float
    board_uuid: str = ""


# The keys are the fields of DeviceMemory.
_MEMORY = {
    "in_use_bytes": Gauge("device_memory_in_use_bytes", "Memory that the trainer's arrays take."),
    "peak_bytes": Gauge("device_memory_peak_bytes", "The most that they have taken."),
    "limit_bytes": Gauge("device_memory_limit_bytes", "The most that they can take."),
}


def memory_samples(memory: Mapping[int, DeviceMemory]) -> Iterator[Sample]:
    for device, report in memory.items():
        for field, value in report.ListFields():
            yield Sample(_MEMORY[field.name], device, value)


def device_families(
    samples: Iterable[Sample], worker_id: str, device_jobs: Mapping[int, str]
) -> Iterable[Metric]:
    families: dict[Gauge, Metric] = {}
    for gauge, device, value, board_uuid in samples:
        name = f"quadriga_{gauge.name}"
        labels = {
            "worker": worker_id,
            "device": str(device),
            "job_id": device_jobs.get(device, ""),
            "uuid": board_uuid,
        }
        family = families.setdefault(gauge, Metric(name, gauge.help, "gauge"))
        family.add_sample(name, {key: text for key, text in labels.items() if text}, value)
    return families.values()
