"""Orders the queue by priority, then by each user's recent device-seconds, then by arrival."""

import bisect
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadriga.coordinator.model.accounts import Accounts
from quadriga.coordinator.model.entities import Job

# A user's later jobs count as if the user had used a little more, up to this fraction. So users
# who have used about the same take turns at devices that come free together.
TURN_MARGIN = 0.1
# The job that has this many of its user's ahead of it gets half of the margin.
HALF_MARGIN_JOBS = 10
# Added to every usage, so that the margin also separates the jobs of users who have used nothing.
_LEAST_USAGE = 1e-3
# Sorts before every share.
_FIRST = -1.0


@dataclass
class Line:
    """The queued jobs in the order in which they are offered devices at `time`."""

    time: float
    usage: dict[str, float]
    # The highest priority comes first.
    by_priority: dict[int, list[Job]] = field(default_factory=dict)
    # The ascending figures by which the jobs of each priority were sorted.
    shares: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    # The first job of each user in each priority.
    heads: list[Job] = field(default_factory=list)
    # The ids of the single jobs that were moved ahead of trials.
    moved_up: set[str] = field(default_factory=set)

    @cached_property
    def jobs(self) -> list[Job]:
        return list(chain.from_iterable(self.by_priority.values()))

    def position(self, job: Job, queued_by_user: int) -> int:
        """Counts from 1. A job that came after `time` is taken to be its user's last."""
        if position := self._positions.get(id(job)):
            return position
        share = _share(self.usage.get(job.user, 0.0), queued_by_user - 1)
        higher = sum(len(of) for priority, of in self.shares.items() if priority > job.priority)
        return higher + bisect.bisect(self.shares.get(job.priority, ()), share) + 1

    def heads_before(self, position: int) -> list[Job]:
        return self._sorted_heads[: bisect.bisect_left(self._sorted_heads, position, key=self._at)]

    def _at(self, job: Job) -> int:
        return self._positions[id(job)]

    @cached_property
    def _sorted_heads(self) -> list[Job]:
        return sorted(self.heads, key=self._at)

    @cached_property
    def _positions(self) -> dict[int, int]:
        return dict(zip(map(id, self.jobs), count(1)))


def fair_order(
    queue: Sequence[Job],
    running: Collection[Job],
    accounts: Accounts,
    last_trial_end: float,
    now: float,
) -> Line:
    """`queue` must be sorted by `queue_key`. A user's own jobs stay in that order."""
    line, start, users = Line(now, accounts.usage(now)), 0, [job.user for job in queue]
    singles = _single_jobs_behind_trials(queue, users, running, last_trial_end)
    while start < len(queue):
        priority = queue[start].priority
        end = bisect.bisect(queue, -priority, start, key=lambda job: -job.priority)
        equals = queue[start:end]
        shares = _shares(equals, users[start:end], line, accounts.half_life_seconds)
        order = np.argsort(shares, kind="stable")  # So the earlier arrival wins a tie.
        jobs = line.by_priority[priority] = [equals[index] for index in order.tolist()]
        line.shares[priority] = shares[order]
        if single_ids := {job.id for job in singles if job.priority == priority}:
            going_first = int(np.count_nonzero(shares == _FIRST))
            line.moved_up |= _move_ahead_of_trials(jobs, going_first, single_ids)
        start = end
    return line


def _share(usage: Any, own_jobs_ahead: Any) -> Any:
    """Takes numbers or arrays."""
    margin = TURN_MARGIN * own_jobs_ahead / (own_jobs_ahead + HALF_MARGIN_JOBS)
    return (usage + _LEAST_USAGE) * (1 + margin)


def _shares(
    jobs: Sequence[Job], users: Sequence[str], line: Line, half_life_seconds: float
) -> NDArray[np.float64]:
    """Returns the figure by which each of the jobs of one priority sorts, and notes the heads."""
    numbers = dict(zip(dict.fromkeys(users), count()))
    owners = np.array([numbers[user] for user in users])
    # The jobs' indexes user by user, and where each user's begin among them.
    grouped = np.argsort(owners, kind="stable")
    begins = np.searchsorted(owners[grouped], np.arange(len(numbers)))
    line.heads += [jobs[index] for index in grouped[begins].tolist()]
    own_jobs_ahead = np.empty_like(grouped)
    own_jobs_ahead[grouped] = np.arange(len(jobs)) - begins[owners[grouped]]
    usage = np.array([line.usage.get(user, 0.0) for user in numbers])[owners]
    for index in [index for index, job in enumerate(jobs) if job.kept_usage or job.goes_first]:
        job, begin = jobs[index], begins[owners[index]]
        kept = job.kept_usage.at(line.time, half_life_seconds) if job.kept_usage else math.inf
        # A job that keeps its place keeps it for its user's earlier jobs too.
        own = grouped[begin : begin + own_jobs_ahead[index] + 1]
        usage[own] = np.minimum(usage[own], _FIRST if job.goes_first else kept)
    return np.where(usage == _FIRST, _FIRST, _share(usage, own_jobs_ahead))


def _single_jobs_behind_trials(
    queue: Sequence[Job], users: Sequence[str], running: Collection[Job], last_trial_end: float
) -> list[Job]:
    """Finds the jobs that are their users' only ones, and have waited while a trial ran.

    Without the second condition, single jobs that follow each other could starve a sweep.
    """
    queued_by = math.inf if any(job.trial for job in running) else last_trial_end
    alone = {user for user, jobs in Counter(users).items() if jobs == 1} if queued_by else set()
    if not alone:
        return []
    alone.difference_update(job.user for job in running)
    jobs = (job for job, user in zip(queue, users, strict=True) if user in alone)
    return [job for job in jobs if not job.trial and job.queued_time < queued_by]


def _move_ahead_of_trials(jobs: list[Job], start: int, single_ids: set[str]) -> set[str]:
    """Moves the single jobs to just before the first trial from `start` on. Returns those moved."""
    first = next((index for index in range(start, len(jobs)) if jobs[index].trial), len(jobs))
    if singles := [job for job in jobs[first:] if job.id in single_ids]:
        jobs[first:] = [*singles, *(job for job in jobs[first:] if job.id not in single_ids)]
    return {job.id for job in singles}
