"""Chooses the running jobs that give way to a waiting one."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection
from itertools import islice
from operator import attrgetter

from quadriga.coordinator.model.demand import Demand
from quadriga.coordinator.model.entities import Job, QueueGroup, Rank
from quadriga.coordinator.scheduler.offers import DeviceOffers
from quadriga.coordinator.scheduler.plan import Allocation

_turn = attrgetter("turn")


class Holders:
    """The running jobs, looked up by the waiting job to which they would give way.

    A job that started in its turn yields only to a higher priority. A backfilled one also yields to
    the jobs that it overtook, which is why backfill cannot starve a large job. Who those are was
    settled when it started, so no change in users' shares preempts anything.
    """

    def __init__(self, jobs: Collection[Job]) -> None:
        self._jobs = jobs
        self._lowest_priority = min((job.priority for job in jobs), default=math.inf)
        self._by_group: defaultdict[QueueGroup, list[Job]] = defaultdict(list)
        self._by_overtaken_turn: defaultdict[int, list[Job]] = defaultdict(list)
        for job in sorted((job for job in jobs if job.attempt.backfilled), key=_turn):
            self._by_group[job.group].append(job)
            for turn in job.attempt.overtaken_turns:
                self._by_overtaken_turn[turn].append(job)

    def any_yields_to(self, job: Job) -> bool:
        return self._lowest_priority < job.priority or bool(self.overtakers_of(job))

    def below(self, priority: int) -> list[Job]:
        """Returns the jobs of a lower priority. The first to give way comes first."""
        lower = (job for job in self._jobs if job.priority < priority)
        return sorted(lower, key=lambda job: (job.priority, not job.attempt.backfilled, -job.turn))

    def overtakers_of(self, job: Job) -> list[Job]:
        """Returns the jobs of this job's own priority that give way to it."""
        own = self._by_group.get(job.group, [])
        others = self._by_overtaken_turn.get(job.turn, [])
        later = own[bisect.bisect(own, job.turn, key=_turn) :]
        return later + [other for other in others if other.priority == job.priority]


class Preemptor:
    """Finds victims for waiting jobs, which must come in the order of their priorities."""

    def __init__(self, free_soon: DeviceOffers, holders: Holders, priority: int) -> None:
        self._free_soon, self._holders = free_soon, holders
        # `offers` counts the devices of both of these as free, and those of the displaced jobs.
        self._lower = holders.below(priority)
        self._overtakers: dict[str, Job] = {}
        self._displaced: set[str] = set()
        self.offers = free_soon.copy()
        for job in self._lower:
            self.offers.release(job)

    def preempt_for(self, job: Job, demand: Demand) -> tuple[Allocation, list[Job]] | None:
        """Returns the job's devices and the victims, whose devices it adds to `free_soon`."""
        self._offer_what_yields_to(job)
        if not (best := self.offers.best_shape(demand.minimum())):
            return None
        shape, pool = best
        each = shape.devices_each
        vacant = self._free_soon.pools(demand.traits)[pool.kind].with_at_least(each)
        chosen = dict.fromkeys(islice(vacant, shape.host_count))
        victims: dict[str, Job] = {}
        leaving: defaultdict[str, list[tuple[Job, Rank]]] = defaultdict(list)
        yielding = (*self._lower, *sorted(self._overtakers.values(), key=_turn, reverse=True))
        holders = (holder for holder in yielding if holder.id not in self._displaced)
        for holder, rank in ((h, rank) for h in holders for rank in h.attempt.ranks):
            worker_id = rank.worker_id
            if len(chosen) == shape.host_count:
                break
            offer = self.offers.by_worker.get(worker_id, 0)
            if offer < each or worker_id in chosen or worker_id not in pool.offering.get(offer, ()):
                continue
            leaving[worker_id].append((holder, rank))
            if needed := self._fewest_victims(worker_id, leaving[worker_id], each):
                chosen[worker_id] = None
                victims.update((victim.id, victim) for victim in needed)
        for victim in victims.values():
            self._displaced.add(victim.id)
            self._free_soon.release(victim)
        return Allocation(list(chosen), each), list(victims.values())

    def _offer_what_yields_to(self, job: Job) -> None:
        while self._lower and self._lower[-1].priority >= job.priority:
            safe = self._lower.pop()
            if safe.id not in self._displaced:
                self.offers.occupy(safe)
        before = self._overtakers
        after = self._overtakers = {other.id: other for other in self._holders.overtakers_of(job)}
        for job_id in sorted(before.keys() - after.keys() - self._displaced):
            self.offers.occupy(before[job_id])
        for job_id in sorted(after.keys() - before.keys() - self._displaced):
            self.offers.release(after[job_id])

    def _fewest_victims(
        self, worker_id: str, candidates: list[tuple[Job, Rank]], devices: int
    ) -> list[Job]:
        """Picks as few of a worker's jobs as leave it that many devices, or none if all cannot."""
        missing = devices - self._free_soon.by_worker[worker_id]
        freed = {device for _, rank in candidates for device in rank.devices}
        if self._free_soon.gain(worker_id, freed) < missing:
            return []
        needed = []
        for job, rank in reversed(candidates):
            if self._free_soon.gain(worker_id, fewer := freed.difference(rank.devices)) < missing:
                needed.append(job)
            else:
                freed = fewer
        return needed
