"""What one scheduling pass decides, and the quotas within which it does."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quadriga.coordinator.model.demand import Demand
from quadriga.coordinator.model.entities import Cause, Job, QueueKey


@dataclass(frozen=True)
class Quotas:
    """How many devices each user's jobs may hold at once."""

    by_user: Mapping[str, int] = field(default_factory=dict)
    # The quota of every user who is not in `by_user`.
    default: int | None = None

    def __bool__(self) -> bool:
        return bool(self.by_user) or self.default is not None

    def of(self, user: str) -> int | None:
        """Returns the user's quota, or None if there is no limit."""
        return self.by_user.get(user, self.default)


class Allocation(NamedTuple):
    """The workers that a job gets, in rank order, and how many devices on each."""

    worker_ids: list[str]
    devices_each: int

    @property
    def device_count(self) -> int:
        return len(self.worker_ids) * self.devices_each


class JobStart(NamedTuple):
    job: Job
    allocation: Allocation
    backfilled: bool
    # The first waiting job of each group that was ahead of it in its priority.
    overtaken: Sequence[Job] = ()


@dataclass
class SchedulingPlan:
    quotas: Quotas = field(default_factory=Quotas)
    starts: list[JobStart] = field(default_factory=list)
    stops: list[tuple[Job, Cause]] = field(default_factory=list)
    # The waiting jobs for which `stops` make room.
    preemptors: list[Job] = field(default_factory=list)
    # The elastic jobs that would run faster on devices that nobody else wants, by id.
    growable: dict[str, Job] = field(default_factory=dict)
    # The first job that could not have each demand. Those behind it cannot either.
    blocked: dict[Demand, QueueKey] = field(default_factory=dict)
    # The blocked demands that even idle workers could not meet.
    unmeetable: set[Demand] = field(default_factory=set)
    # Each user's first job that waits for the quota. The user's later jobs wait behind it.
    over_quota: dict[str, Job] = field(default_factory=dict)
    # The ids of the jobs for which their users' quotas had room.
    within_quota: set[str] = field(default_factory=set)
    # The devices of each user's running jobs, counting those that this plan starts.
    held_devices: Counter[str] = field(default_factory=Counter)
    # The ids of jobs whose devices are promised, but still being vacated.
    promised: set[str] = field(default_factory=set)
    # The pass reached its limit of starts or preemptions, and left the rest to the next.
    is_partial: bool = False
    valid_until: float = math.inf
    # Caches why each of the `unmeetable` demands cannot be met.
    reasons: dict[Demand, str] = field(default_factory=dict)

    @property
    def is_final(self) -> bool:
        """Whether another pass, right after this plan is carried out, would add nothing."""
        # Starts and stops may move the devices kept for a waiting job, and so free others.
        return not self.is_partial and not (self.keeps_devices and (self.starts or self.stops))

    @property
    def keeps_devices(self) -> bool:
        return bool(self.promised) or self.valid_until < math.inf

    def already_blocks(self, job: Job) -> bool:
        """Whether a pass with this new job in the queue would decide the same."""
        if self.keeps_devices:  # Its user's share may put it ahead of a job that they are kept for.
            return False
        if self.quotas.of(job.user) is not None:
            first = self.over_quota.get(job.user)
            return first is not None and first.group == job.group
        return job.demand in self.blocked and self.blocked[job.demand] < job.queue_key

    def waits_for_quota(self, job: Job) -> bool:
        return job.user in self.over_quota and job.id not in self.within_quota
