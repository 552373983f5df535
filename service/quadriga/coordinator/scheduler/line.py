"""The whole queue in order, for showing places in line. Scheduling does not need it."""

import bisect
import math
from collections.abc import Iterator
from itertools import chain

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.scheduler.fair_order import FairOrder, share


class Line:
    """A copy of an order, which can still be read after the queue has changed."""

    def __init__(self, order: FairOrder) -> None:
        self.time, self.usage = order.time, order.usage
        self._keys = {priority: order.sorted_keys(priority) for priority in order.by_priority}
        self._positions = {key[-1]: at for at, key in enumerate(chain(*self._keys.values()), 1)}
        heads = {group: group.backlog.jobs[0] for group in chain(*order.by_priority.values())}
        self._heads = sorted((self._positions[job.turn], job) for job in heads.values())
        # The turns of the jobs that are further ahead than their users' usage would put them.
        self.moved_up = set(order.moved_up)
        self.keeping_place = {job.turn for group, job in heads.items() if group.keeps_place}

    def position(self, job: Job, queued_by_user: int = 1) -> int:
        """Counts from 1. A job that came after `time` is taken to be its user's last."""
        if job.turn in self._positions:
            return self._positions[job.turn]
        higher = sum(len(keys) for priority, keys in self._keys.items() if priority > job.priority)
        key = share(self.usage.get(job.user, 0.0), queued_by_user - 1), math.inf
        return 1 + higher + bisect.bisect(self._keys.get(job.priority, []), key)

    def heads_before(self, position: int) -> Iterator[Job]:
        """Yields each group's first job, if that is ahead of this position."""
        return (job for at, job in self._heads if at < position)
