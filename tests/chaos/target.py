"""The trainer at which a fault is aimed, and what became of its attempt."""

import json
from pathlib import Path

from tests.chaos.workload import has_stepped, is_training, until


class MissedError(Exception):
    """The scheduler moved the target first, so the fault does not count."""


class Target:
    def __init__(self, site, job, random, rank=None):
        status = job.status()
        if not is_training(status):
            raise MissedError
        self.job, self.attempt = job, status.attempts[-1]
        self.location = Path(status.checkpoint_location)
        hosts = list(self.attempt.workers)
        self.host = site.hosts[random.choice(hosts) if rank is None else hosts[rank]]
        self.trainer = self.host.trainer(job.id, self.attempt.number)
        if not self.trainer:
            raise MissedError

    def __str__(self):
        hosts = "+".join(self.attempt.workers)
        return f"host {self.host.id} of attempt {self.attempt.number} on {hosts}"

    def now(self):
        return self.job.status().attempts[self.attempt.number - 1]

    def ends_as(self, outcome, *, blamed=True):
        """Returns the attempt's record, which must name this fault as the first cause."""
        until(lambda: self.now().end_time, f"the attempt to end as {outcome}")
        ended = self.now()
        if ended.outcome != outcome and ended.outcome in ("RESIZED", "PREEMPTED"):
            raise MissedError
        expected = outcome, self.host.id if blamed else None
        assert (ended.outcome, ended.cause_worker_id) == expected, (expected, ended)
        return ended

    def goes_on(self):
        """Its attempt must outlast the fault."""
        step = self.now().last_step
        until(lambda: (now := self.now()).outcome or now.last_step > step, "another step")
        assert self.now().outcome in (None, "RESIZED", "PREEMPTED"), self.now()

    def successor(self):
        """The next attempt to complete a step."""
        return until(self.stepped_successor, "the job to train again")

    def stepped_successor(self):
        return next(filter(has_stepped, self._later_attempts()), None)

    def trains(self, steps):
        last = self.now().last_step + steps
        until(lambda: (now := self.now()).outcome or now.last_step >= last, "more steps")

    def storage_faults(self):
        return sum(attempt.outcome == "STORAGE_FAULT" for attempt in self._later_attempts())

    def awaits_storage_fault(self):
        """No attempt may train meanwhile, and the history must stay."""
        step = self.job.status().step
        until(lambda: self.storage_faults() or self.stepped_successor(), "a storage fault")
        assert not self.stepped_successor() and self.job.status().step >= step, self.job.status()

    def _later_attempts(self):
        status = self.job.status()
        assert not status.has_ended, status
        return status.attempts[self.attempt.number :]

    def loses_no_step(self, outcome, **blame):
        ended, successor = self.ends_as(outcome, **blame), self.successor()
        # A step whose evaluation the stop cut short is saved, and reported by the successor.
        assert successor.restored_step - ended.last_step in (0, 1), (ended, successor)

    def whole_checkpoints(self):
        """By attempt and step, read from the disk and not from the coordinator."""
        found = {}
        for manifest in self.location.glob("step-*/quadriga.json"):
            _, step, _, attempt = manifest.parent.name.split("-")
            if not manifest.with_name("DAMAGED.txt").exists():
                found[int(attempt), int(step)] = manifest.parent
        return found

    def saves_again(self):
        before = self.whole_checkpoints().keys()
        until(lambda: self.whole_checkpoints().keys() - before, "a new checkpoint")

    def has_event(self, kind, since):
        return any(e.kind == kind and e.time >= since for e in self.job.status().events)


def manifest_of(checkpoint):
    return json.loads((checkpoint / "quadriga.json").read_text())["manifest"]
