"""How a job's microbatches and arrays are divided among its devices."""

from dataclasses import dataclass

from quadriga.train.data.microbatches import Microbatching
from quadriga.train.planning.sharding_rules import ParallelDims, Partition

DEFAULT_AXIS = "data"
HOSTS_AXIS = "hosts"


@dataclass(frozen=True)
class ParallelPlan:
    strategy: str
    dims: ParallelDims
    microbatching: Microbatching
    partitions: dict[str, Partition]
    """How each leaf of the model is sharded."""
    axis_name: str = DEFAULT_AXIS
    """The data-parallel axis, over which fsdp shards and the loss's own collectives run."""

    @property
    def is_fsdp(self) -> bool:
        return self.strategy == "fsdp"

    @property
    def is_sharded(self) -> bool:
        return self.is_fsdp or self.dims.tensor > 1

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices take different microbatches."""
        is_hybrid = self.is_fsdp and self.dims.replicas > 1
        return (HOSTS_AXIS, self.axis_name) if is_hybrid else (self.axis_name,)

    @property
    def axis_env(self) -> list[tuple[str, int]]:
        """Lets `jax.make_jaxpr` trace collectives over the data-parallel axis without devices."""
        return [(self.axis_name, self.microbatching.devices)]
