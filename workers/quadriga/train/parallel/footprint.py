"""The memory that a compiled program takes on each device, and how much there is."""

import ctypes
import re
from collections.abc import Sequence
from platform import libc_ver
from typing import Any, NamedTuple

import jax
import psutil

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory|CUDA_ERROR_OUT_OF_MEMORY")
# These allocate from what JAX's pool leaves free on a GPU.
_LIBRARY_OUT_OF_MEMORY = re.compile(
    r"(?i:nccl).*(out of memory|Failed to CUDA \w*alloc)|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED",
    re.DOTALL,
)


class StepTooLargeError(MemoryError):
    """The step does not fit. Any other MemoryError is the host's, as from reading the data."""


class Footprint(NamedTuple):
    """A step's bytes on each device, by XLA's own count."""

    arguments: int
    """The state and the batch."""
    temporaries: int
    """Activations, gradients and whatever else lives only during the step."""

    @property
    def total(self) -> int:
        return self.arguments + self.temporaries


def footprint_of(compiled: Any) -> Footprint:
    stats = compiled.memory_analysis()
    new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    return Footprint(stats.argument_size_in_bytes, stats.temp_size_in_bytes + new_outputs)


def limit_bytes(devices: Sequence[Any]) -> int:
    """The memory of one device. CPU devices share their host's memory."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    reported = (local[0].memory_stats() or {}).get("bytes_limit")
    return int(reported or psutil.virtual_memory().total // len(local))


def accelerator_bytes() -> int | None:
    """The memory that JAX may use on one of this host's devices, unless they are CPUs."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or None


def require_fits_in_memory(needed: int, devices: Sequence[Any]) -> None:
    """Raises for a step that needs too many bytes. On CPU the kernel would just kill it."""
    if needed > limit_bytes(devices):
        raise StepTooLargeError(f"a step needs {needed / 1e9:,.1f} GB on each device")


def return_freed_memory() -> None:
    """glibc keeps what compiling has freed, which is half a gigabyte for a model of 30 layers."""
    if libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    # No type or status code serves: JAX raises a plain ValueError for some failed allocations.
    return bool(_OUT_OF_MEMORY.search(str(error))) or isinstance(error, StepTooLargeError)


def is_out_of_memory_beside_jax(error: BaseException) -> bool:
    return bool(_LIBRARY_OUT_OF_MEMORY.search(str(error)))
