"""Chooses the running jobs that give way to a waiting one."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from quadriga.coordinator.model.demand import Demand
from quadriga.coordinator.model.entities import Job, Place
from quadriga.coordinator.scheduler.plan import Layout
from quadriga.coordinator.scheduler.room import Fleet, Room


def standing(job: Job) -> Place:
    """A running job gives way to a waiting one whose place is before this.

    One that started in its turn stands before all of its priority, and a backfilled one only
    where it stood in line. That is why backfill cannot starve a large job.
    """
    return job.place if job.attempt.backfilled else (job.place[0], 0)


class Reclaimer:
    """Serves waiting jobs in their order. Each can displace fewer jobs than the one before."""

    def __init__(self, fleet: Fleet, soon: Room, holders: Iterable[Job]) -> None:
        self._soon = soon
        # The first to give way comes first.
        self._holders = sorted(holders, key=lambda job: (standing(job), job.turn), reverse=True)
        self._displaced: set[str] = set()
        self.room = Room(fleet, dict(soon.offers))
        for job in self._holders:
            self.room.release(job)

    def make_room(self, job: Job, demand: Demand) -> tuple[Layout, list[Job]] | None:
        """Where the job can go, and who must leave for that. Their devices join `soon`."""
        while self._holders and standing(self._holders[-1]) <= job.place:
            safe = self._holders.pop()
            if safe.id not in self._displaced:
                self.room.occupy(safe)
        if not (best := self.room.best_shape(demand.minimum())):
            return None
        shape, pool = best
        each = shape.devices_each
        vacant = self._soon.pools(demand.traits)[pool.kind].with_at_least(each)
        chosen = dict.fromkeys(islice(vacant, shape.host_count))
        victims: dict[str, Job] = {}
        leaving: defaultdict[str, list[Job]] = defaultdict(list)
        for holder, worker_id in self._holdings():
            if len(chosen) == shape.host_count:
                break
            offer = self.room.offers.get(worker_id, 0)
            if offer < each or worker_id in chosen or worker_id not in pool.offering.get(offer, ()):
                continue
            leaving[worker_id].append(holder)
            if needed := self._needed(leaving[worker_id], each - self._soon.offers[worker_id]):
                chosen[worker_id] = None
                victims.update((victim.id, victim) for victim in needed)
        for victim in victims.values():
            self._displaced.add(victim.id)
            self._soon.release(victim)
        return Layout(list(chosen), each), list(victims.values())

    def _holdings(self) -> Iterable[tuple[Job, str]]:
        for job in self._holders:
            if job.id not in self._displaced:
                for rank in job.attempt.ranks:
                    yield job, rank.worker_id

    @staticmethod
    def _needed(candidates: list[Job], devices: int) -> list[Job]:
        """As few of one worker's jobs as free that many devices; none if all cannot."""
        spare = sum(map(_devices_each, candidates)) - devices
        if spare < 0:
            return []
        needed = []
        for job in reversed(candidates):
            if _devices_each(job) <= spare:
                spare -= _devices_each(job)
            else:
                needed.append(job)
        return needed


def _devices_each(job: Job) -> int:
    return len(job.attempt.ranks[0].devices)
