from types import SimpleNamespace

import jax

from quadriga.train.reporting.device_memory import MemoryGauge
from quadriga.v1.trainer_pb2 import DeviceMemory


def test_the_cpu_reports_no_memory():
    assert MemoryGauge().read_if_due() == [DeviceMemory()] * jax.local_device_count()


def test_each_device_keeps_its_place_whatever_it_reports(monkeypatch):
    def broken():
        raise jax.errors.JaxRuntimeError("INTERNAL: the device is gone")

    answers = [
        lambda: {"bytes_in_use": 2**35, "peak_bytes_in_use": 2**36, "bytes_limit": 2**37},
        broken,
        lambda: {"bytes_in_use": 0, "num_allocs": 3},
    ]
    devices = [SimpleNamespace(memory_stats=answer) for answer in answers]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    gauge = MemoryGauge()
    assert gauge.read_if_due() == [
        DeviceMemory(in_use_bytes=2**35, peak_bytes=2**36, limit_bytes=2**37),
        DeviceMemory(),
        DeviceMemory(in_use_bytes=0),
    ]
    assert gauge.read_if_due() == []
