"""Asks JAX how full this host's devices are. GPUs and TPUs say; the CPU does not."""

import time
from contextlib import suppress

import jax

from quadriga.v1.trainer_pb2 import DeviceMemory

READ_EVERY_SECONDS = 5.0


class MemoryGauge:
    def __init__(self) -> None:
        self._due = 0.0

    def read_if_due(self) -> list[DeviceMemory]:
        """One for each local device, in order, or none."""
        if time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + READ_EVERY_SECONDS
        return [_read(device) for device in jax.local_devices()]


def _read(device: jax.Device) -> DeviceMemory:
    stats: dict[str, int] = {}
    with suppress(jax.errors.JaxRuntimeError):  # A broken device is the step's to report.
        stats = device.memory_stats() or {}
    return DeviceMemory(
        in_use_bytes=stats.get("bytes_in_use"),
        peak_bytes=stats.get("peak_bytes_in_use"),
        limit_bytes=stats.get("bytes_limit"),
    )
