"""A seeded storm of real faults against real processes."""

import random
import time
from collections import Counter
from typing import NamedTuple

from tests.chaos import invariants
from tests.chaos.faults import FAULTS
from tests.chaos.site import Site
from tests.chaos.target import MissedError, Target
from tests.chaos.workload import RESIDENTS, Workload, until

TRIES_PER_FAULT = 4


class Summary(NamedTuple):
    faults: Counter[str]
    jobs: int
    sweeps: int
    outcomes: Counter[str]
    resized_jobs: int


class Storm:
    def __init__(self, site, workload):
        self.site, self.workload = site, workload

    def strike(self, fault, seed):
        """Returns what was hit. Each fault has its own seed, so that a miss shifts no other."""
        for _ in range(TRIES_PER_FAULT):
            self.random = random.Random(seed)
            until(lambda: set(self.worker_states().values()) == {"READY"}, "every host to be back")
            self.workload.settle()
            try:
                fault(self)
            except MissedError:
                continue
            return self._aimed_at
        raise AssertionError(f"{fault.__name__} missed {TRIES_PER_FAULT} times in a row.")

    def aim(self, kind=None, rank=None):
        kind = kind or self.random.choice(RESIDENTS)
        target = Target(self.site, self.workload.residents[kind].job, self.random, rank)
        self._aimed_at = f"{kind} job, {target}"
        return target

    def worker_states(self):
        return {worker.id: worker.state for worker in self.site.client.workers()}


def schedule(seed, count, kinds=FAULTS):
    """Shuffled rounds in which every kind comes once, each fault with a seed of its own."""
    dice = random.Random(seed)
    rounds = (dice.sample(kinds, len(kinds)) for _ in range(0, count, len(kinds)))
    return [(fault, dice.getrandbits(32)) for shuffled in rounds for fault in shuffled][:count]


def run_storm(folder, faults):
    """Raises AssertionError if a fault gets the wrong response or an invariant is broken."""
    began, landed = time.monotonic(), Counter()
    with Site(folder) as site:
        hosts = site.hosts.values()
        with invariants.no_two_processes_share_a_device(hosts):
            workload = Workload(site.client, folder)
            storm = Storm(site, workload)
            for number, (fault, seed) in enumerate(faults, 1):
                hit = storm.strike(fault, seed)
                landed[fault.__name__] += 1
                seconds = time.monotonic() - began
                print(f"{seconds:5.0f} s {number:3} {fault.__name__:<25}{hit}", flush=True)
            workload.finish()
        until(lambda: not any(host.live_trainers() for host in hosts), "every trainer to leave")
        jobs = workload.jobs_by_kind()
        statuses = [job.status() for _, job in jobs]
        invariants.check_no_two_attempts_share_a_device(statuses)
        invariants.check_no_job_thrashed(statuses, len(faults))
        invariants.check_no_job_started_over(statuses)
        for kind, job in jobs:
            invariants.check_same_result(job, workload.undisturbed[kind])
        for sweep in workload.sweeps:
            invariants.check_sweep(sweep.status(), site.client.jobs(), workload.undisturbed)
        site.shut_down()
        assert not site.marked_processes(), f"Left over: {site.marked_processes()}"
    return Summary(
        faults=landed,
        jobs=len(statuses),
        sweeps=len(workload.sweeps),
        outcomes=Counter(attempt.outcome for status in statuses for attempt in status.attempts),
        resized_jobs=sum(len(invariants.sizes_trained_on(status)) > 1 for status in statuses),
    )
