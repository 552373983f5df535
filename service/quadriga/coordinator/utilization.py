"""How busy the coordinator has been, so that work which can wait gives way to calls."""

import math
from typing import NamedTuple, Self

# Python runs on one core. Beyond this share of it, calls queue for longer than they run.
BUSY_CORES = 0.7
MEMORY_SECONDS = 0.5


class Utilization(NamedTuple):
    """A moving average of the cores in use, and the two clocks at its last reading."""

    seconds: float
    processor_seconds: float
    cores: float = 0.0

    @property
    def is_busy(self) -> bool:
        return self.cores > BUSY_CORES

    def at(self, seconds: float, processor_seconds: float) -> Self:
        elapsed = seconds - self.seconds
        recent = (processor_seconds - self.processor_seconds) / elapsed
        cores = recent + (self.cores - recent) * math.exp(-elapsed / MEMORY_SECONDS)
        return type(self)(seconds, processor_seconds, cores)
