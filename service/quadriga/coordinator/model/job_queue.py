"""The queued jobs, indexed so that a scheduling pass need not look at each."""

import bisect
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from quadriga.coordinator.model.demand import Demand
from quadriga.coordinator.model.entities import Job, QueueGroup

_turn = attrgetter("turn")


class Backlog:
    """The queued jobs of one group. Each list is sorted by turn."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        # The jobs' turns once more, since reading them from thousands of jobs is slow.
        self.turns: list[int] = []
        self.by_demand: dict[Demand, list[Job]] = {}
        # The jobs that have `kept_usage` or `goes_first`, by turn.
        self.keeping_place: dict[int, Job] = {}

    def count_before(self, job: Job) -> int:
        return bisect.bisect_left(self.turns, job.turn)


class JobQueue:
    """A job's priority, turn and demand must not change while it is in here."""

    def __init__(self) -> None:
        self.backlogs: dict[QueueGroup, Backlog] = {}
        self.count_by_user: Counter[str] = Counter()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Job]:
        return (job for backlog in self.backlogs.values() for job in backlog.jobs)

    def add(self, job: Job) -> None:
        backlog = self.backlogs.setdefault(job.group, Backlog())
        index = backlog.count_before(job)
        backlog.jobs.insert(index, job)
        backlog.turns.insert(index, job.turn)
        bisect.insort(backlog.by_demand.setdefault(job.demand, []), job, key=_turn)
        if job.kept_usage or job.goes_first:
            self.note_kept_place(job)
        self.count_by_user[job.user] += 1
        self._length += 1

    def remove(self, job: Job) -> None:
        backlog = self.backlogs[job.group]
        alike = backlog.by_demand[job.demand]
        del alike[bisect.bisect_left(alike, job.turn, key=_turn)]
        index = backlog.count_before(job)
        del backlog.jobs[index], backlog.turns[index]
        backlog.keeping_place.pop(job.turn, None)
        if not alike:
            del backlog.by_demand[job.demand]
        if not backlog.jobs:
            del self.backlogs[job.group]
        self.count_by_user[job.user] -= 1
        self._length -= 1

    def note_kept_place(self, job: Job) -> None:
        """Call it after setting a queued job's `kept_usage` or `goes_first`."""
        self.backlogs[job.group].keeping_place[job.turn] = job
