"""What a job asks of workers, in a form that like jobs share."""

import functools
from typing import NamedTuple

from quadriga.v1 import spec_pb2, worker_pb2
from quadriga.wire.jobs.spec import accumulation_rounds

# A phrase such as "the label zone=a". A worker has traits, and a job needs some of them.
Trait = str


class Demand(NamedTuple):
    fewest: int
    most: int
    microbatches: int
    traits: frozenset[Trait]
    deterministic: bool
    tensor: int = 1
    """The devices come in groups of this many, and each group takes one microbatch at a time."""

    def rounds(self, devices: int) -> int:
        """Accumulation rounds in a step, which is what more devices shorten."""
        return accumulation_rounds(self.microbatches, devices // self.tensor, self.deterministic)

    def enough_for(self, rounds: int) -> int:
        """The fewest devices that take at most that many rounds."""
        return max(self.fewest, -(-self.microbatches // rounds) * self.tensor)

    def at_most(self, devices: int) -> "Demand":
        """Below `fewest`, that is a demand which nothing meets."""
        return self._replace(most=devices) if devices < self.most else self

    def minimum(self) -> "Demand":
        """The same, but content with the fewest devices that can be had."""
        return self._replace(microbatches=1)


def demand_of(spec: spec_pb2.JobSpec) -> Demand:
    resources = spec.resources
    tensor = spec.parallelism.tensor or 1
    fewest = resources.devices or resources.min_devices or tensor
    most = resources.devices or resources.max_devices or tensor
    matters = spec.microbatch_size and fewest < most
    microbatches = spec.batch_size // spec.microbatch_size if matters else most // tensor
    traits = _traits(resources.platform, dict(resources.labels), list(spec.secrets))
    return _interned(Demand(fewest, most, microbatches, traits, spec.deterministic, tensor))


@functools.lru_cache(maxsize=1024)
def _interned(demand: Demand) -> Demand:
    """One object for equal demands, which a pass over a long queue need not compare."""
    return demand


def traits_of(info: worker_pb2.WorkerInfo) -> frozenset[Trait]:
    return _traits(info.platform, dict(info.labels), list(info.secrets))


def _traits(platform: str, labels: dict[str, str], secrets: list[str]) -> frozenset[Trait]:
    return frozenset(
        [f"the platform {platform}"] * bool(platform)
        + [f"the label {name}={value}" for name, value in labels.items()]
        + [f"the secret {name}" for name in secrets]
    )
