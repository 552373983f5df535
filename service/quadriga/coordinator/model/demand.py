"""What a job needs from workers, as a value that is equal for jobs with equal needs."""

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
        """Returns the rounds of gradient accumulation in a step, which more devices reduce."""
        return accumulation_rounds(self.microbatches, devices // self.tensor, self.deterministic)

    def enough_for(self, rounds: int) -> int:
        """Returns the fewest devices that need at most that many rounds."""
        return max(self.fewest, -(-self.microbatches // rounds) * self.tensor)

    def at_most(self, devices: int) -> "Demand":
        """Caps the demand. With a cap below `fewest`, nothing can meet the result."""
        return self._replace(most=devices) if devices < self.most else self

    def minimum(self) -> "Demand":
        """Returns the same demand, but preferring the fewest devices that can be had."""
        return self._replace(microbatches=1)


# Returns one object for equal demands, so that a pass compares them by identity.
_interned = functools.lru_cache(maxsize=1024)(Demand)


def demand_of(spec: spec_pb2.JobSpec) -> Demand:
    resources = spec.resources
    tensor = spec.parallelism.tensor or 1
    fewest = resources.devices or resources.min_devices or tensor
    most = resources.devices or resources.max_devices or tensor
    matters = spec.microbatch_size and fewest < most
    microbatches = spec.batch_size // spec.microbatch_size if matters else most // tensor
    traits = _traits(resources.platform, dict(resources.labels), list(spec.secrets))
    return _interned(fewest, most, microbatches, traits, spec.deterministic, tensor)


def traits_of(info: worker_pb2.WorkerInfo) -> frozenset[Trait]:
    return _traits(info.platform, dict(info.labels), list(info.secrets))


def _traits(platform: str, labels: dict[str, str], secrets: list[str]) -> frozenset[Trait]:
    return frozenset(
        [f"the platform {platform}"] * bool(platform)
        + [f"the label {name}={value}" for name, value in labels.items()]
        + [f"the secret {name}" for name in secrets]
    )
