"""Reads NVIDIA's GPUs through NVML."""

import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from quadriga.agent.monitoring.device_series import Gauge, Sample

UUIDS_TIMEOUT_SECONDS = 60
BUSY_SECONDS = 2.0

MEMORY_USED = Gauge("gpu_memory_used_bytes", "Memory that processes have reserved.")
MEMORY_TOTAL = Gauge("gpu_memory_total_bytes", "Memory of the GPU, or of the MIG instance.")
UTILIZATION = Gauge("gpu_utilization_ratio", "The share of recent time in which a kernel ran.")
TEMPERATURE = Gauge("gpu_temperature_celsius", "The board's GPU temperature.")
POWER = Gauge("gpu_power_watts", "The board's power draw.")
POWER_LIMIT = Gauge("gpu_power_limit_watts", "The draw at which the board slows down.")


class _Gpu(NamedTuple):
    # These are NVML handles. They differ for a MIG instance, which shares its board's sensors.
    device: Any
    board: Any
    board_uuid: str


def _temperature(gpu: _Gpu) -> Any:
    try:
        return pynvml.nvmlDeviceGetTemperatureV(gpu.board, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError_FunctionNotFound:  # Older drivers have only the deprecated call.
        return pynvml.nvmlDeviceGetTemperature(gpu.board, pynvml.NVML_TEMPERATURE_GPU)


_SENSORS: dict[Gauge, Callable[[_Gpu], float]] = {
    MEMORY_USED: lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu.device).used,
    MEMORY_TOTAL: lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu.device).total,
    UTILIZATION: lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu.device).gpu / 100,
    TEMPERATURE: _temperature,
    POWER: lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu.board) / 1000,
    POWER_LIMIT: lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu.board) / 1000,
}


class Gpus:
    def __init__(self) -> None:
        """Raises OSError if the driver cannot be asked."""
        self._lock = threading.Lock()
        try:
            pynvml.nvmlInit()
            self._gpus = [_find(uuid) for uuid in _cuda_uuids()]
        except (pynvml.NVMLError, subprocess.TimeoutExpired) as error:
            raise OSError(str(error)) from None

    def read(self) -> list[Sample]:
        """Reads every sensor, leaving out those that a GPU lacks or that fail.

        A broken GPU can hang a call forever. That costs one scrape; later ones omit the GPUs.
        """
        if not self._lock.acquire(timeout=BUSY_SECONDS):
            return []
        try:
            samples = []
            for index, gpu in enumerate(self._gpus):
                for gauge, sense in _SENSORS.items():
                    with suppress(pynvml.NVMLError):
                        samples.append(Sample(gauge, index, sense(gpu), gpu.board_uuid))
            return samples
        finally:
            self._lock.release()


def _cuda_uuids() -> list[str]:
    child = subprocess.run(
        [sys.executable, "-P", "-m", "quadriga.agent.host.cuda_uuids"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=UUIDS_TIMEOUT_SECONDS,
    )
    if child.returncode:
        raise OSError(child.stderr.strip().rpartition("\n")[2])
    return child.stdout.split()


def _find(uuid: str) -> _Gpu:
    """Finds a GPU or a MIG instance. CUDA's UUID lacks the prefix that NVML needs."""
    try:
        device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        device = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
        return _Gpu(device, board, pynvml.nvmlDeviceGetUUID(board))
    return _Gpu(device, device, f"GPU-{uuid}")
