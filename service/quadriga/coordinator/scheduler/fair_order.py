"""Orders the queue by priority, then by each user's recent device-seconds, then by arrival."""

import bisect
import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, chain

from quadriga.coordinator.model.accounts import Accounts
from quadriga.coordinator.model.entities import Job, QueueGroup
from quadriga.coordinator.model.job_queue import Backlog, JobQueue

# A user's later jobs count as if the user had used a little more, up to this fraction. So users
# who have used about the same take turns at devices that come free together.
TURN_MARGIN = 0.1
# The job that has this many of its user's ahead of it gets half of the margin.
HALF_MARGIN_JOBS = 10
# Added to every usage, so that the margin also separates the jobs of users who have used nothing.
_LEAST_USAGE = 1e-3
# The usage and the share of a job that goes first.
_FIRST = -1.0

# Sorts the jobs of one priority. It begins with a share, and ends with the job's turn.
SortKey = tuple[float, ...]


def share(usage: float, own_jobs_ahead: int) -> float:
    if usage == _FIRST:
        return _FIRST
    margin = TURN_MARGIN * own_jobs_ahead / (own_jobs_ahead + HALF_MARGIN_JOBS)
    return (usage + _LEAST_USAGE) * (1 + margin)


class GroupOrder:
    """Gives the sort keys of one group's jobs, by their user's usage alone."""

    def __init__(self, group: QueueGroup, backlog: Backlog, accounts: Accounts, now: float) -> None:
        self.group, self.backlog = group, backlog
        # A job that keeps its place keeps it for the group's earlier jobs too. So the usage that
        # counts for a turn up to `_turns[i]` is `_usages[i]`, and for a later one the present.
        self._turns = sorted(backlog.keeping_place)
        latest_first = (backlog.keeping_place[turn] for turn in reversed(self._turns))
        kept = (_kept_usage(job, accounts, now) for job in latest_first)
        self._usages = [*accumulate(kept, min, initial=accounts.usage_of(group.user, now))][::-1]

    @property
    def keeps_place(self) -> bool:
        """Whether the first job counts with less than its user's present usage."""
        return self._usages[0] < self._usages[-1]

    def key(self, job: Job) -> SortKey:
        usage = self._usages[bisect.bisect_left(self._turns, job.turn)]
        return share(usage, self.backlog.count_before(job)), job.turn

    def all_keys(self) -> list[SortKey]:
        if self._turns:
            return list(map(self.key, self.backlog.jobs))
        usage = self._usages[0]
        return [(share(usage, ahead), turn) for ahead, turn in enumerate(self.backlog.turns)]


class FairOrder:
    """The order of the queue at one moment. It is void once the queue changes."""

    def __init__(
        self,
        queue: JobQueue,
        running: Collection[Job],
        accounts: Accounts,
        last_trial_end: float,
        now: float,
    ) -> None:
        self.time, self.usage = now, accounts.usage(now)
        # The highest priority comes first.
        self.by_priority: dict[int, list[GroupOrder]] = {}
        for group in sorted(queue.backlogs, reverse=True):
            order = GroupOrder(group, queue.backlogs[group], accounts, now)
            self.by_priority.setdefault(group.priority, []).append(order)
        # The keys of the single jobs that go ahead of trials, by the jobs' turns.
        self.moved_up: dict[float, SortKey] = {}
        if any(group.are_trials for group in queue.backlogs):
            self._move_up_single_jobs(queue, running, last_trial_end)

    def sorted_keys(self, priority: int) -> list[SortKey]:
        keys = chain.from_iterable(order.all_keys() for order in self.by_priority[priority])
        return sorted(self.moved_up.get(key[-1], key) for key in keys)

    def candidates(self, priority: int, is_hopeless: Callable[[Job], bool]) -> Iterator[Job]:
        """Yields the jobs of one priority in order.

        Once a job that it has yielded is hopeless, it skips the rest of that group's jobs with the
        same demand. So a pass takes no longer for the thousands that wait behind such a job.
        """

        def entry(
            order: GroupOrder, alike: list[Job], index: int
        ) -> tuple[SortKey, GroupOrder, list[Job], int]:
            job = alike[index]
            return self.moved_up.get(job.turn) or order.key(job), order, alike, index

        orders = self.by_priority[priority]
        heap = [entry(o, alike, 0) for o in orders for alike in o.backlog.by_demand.values()]
        heapq.heapify(heap)
        while heap:
            _, order, alike, index = heapq.heappop(heap)
            yield alike[index]
            if index + 1 < len(alike) and not is_hopeless(alike[index]):
                heapq.heappush(heap, entry(order, alike, index + 1))

    def _move_up_single_jobs(
        self, queue: JobQueue, running: Collection[Job], last_trial_end: float
    ) -> None:
        # A job must have waited while a trial ran, or a series of single jobs could starve a sweep.
        queued_by = math.inf if any(job.trial for job in running) else last_trial_end
        job_counts = Counter(job.user for job in running if not job.trial)
        for group, backlog in queue.backlogs.items():
            job_counts[group.user] += 0 if group.are_trials else len(backlog.jobs)
        for orders in self.by_priority.values():
            if not (first_trial := _first_trial_key(orders)):
                continue
            trial_share, trial_turn = first_trial
            for order in orders:
                for job in _single_jobs(order, job_counts[order.group.user]):
                    key = order.key(job)
                    if job.queued_time < queued_by and key > first_trial:
                        self.moved_up[job.turn] = (trial_share, trial_turn - 0.5, *key)


def _kept_usage(job: Job, accounts: Accounts, now: float) -> float:
    if job.goes_first or not job.kept_usage:
        return _FIRST
    return job.kept_usage.at(now, accounts.half_life_seconds)


def _first_trial_key(orders: list[GroupOrder]) -> SortKey | None:
    """Leaves out the trials that go first, since the devices are already theirs."""
    keys = (key for order in orders if order.group.are_trials for key in order.all_keys())
    return min((key for key in keys if key[0] != _FIRST), default=None)


def _single_jobs(order: GroupOrder, users_job_count: int) -> list[Job]:
    """A job is single if its user has no other but trials.

    Without tokens there is no telling whose a job is, so the first with each demand counts.
    """
    if order.group.are_trials or (order.group.user and users_job_count > 1):
        return []
    return [alike[0] for alike in order.backlog.by_demand.values()]
