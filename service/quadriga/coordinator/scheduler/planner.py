"""One scheduling pass: a pure function from the cluster's state to a plan."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from quadriga.coordinator.model.demand import Demand, Trait
from quadriga.coordinator.model.entities import Cause, Job, QueueGroup, Worker
from quadriga.coordinator.model.retries import workers_to_avoid
from quadriga.coordinator.scheduler.fair_order import FairOrder
from quadriga.coordinator.scheduler.offers import DeviceOffers, WorkerIndex
from quadriga.coordinator.scheduler.plan import Allocation, JobStart, Quotas, SchedulingPlan
from quadriga.coordinator.scheduler.preemption import Holders, Preemptor
from quadriga.v1 import job_pb2

# A burst is spread over several passes, so that calls are answered in between.
MAX_STARTS = 250
MAX_PREEMPTIONS = 16


def plan_scheduling_pass(
    workers: Iterable[Worker],
    order: FairOrder,
    running: Collection[Job],
    now: float,
    quotas: Quotas,
) -> SchedulingPlan:
    """Decides which jobs start, stop or could grow."""
    plan = SchedulingPlan(quotas)
    planner = _Planner(plan, WorkerIndex(w for w in workers if w.takes_jobs), running, now)
    for priority in order.by_priority:
        if not planner.serve_in_order(order.candidates(priority, planner.is_hopeless)):
            plan.is_partial = True
            break
    planner.find_room_to_grow(order.usage)
    return plan


class _Planner:
    def __init__(
        self, plan: SchedulingPlan, index: WorkerIndex, running: Collection[Job], now: float
    ) -> None:
        self.plan = plan
        self._index, self._now = index, now
        workers = index.workers.items()
        self._capacity = DeviceOffers(index, {id_: worker.device_count for id_, worker in workers})
        self._meets_minimum: dict[tuple[int, frozenset[Trait], int], bool] = {}
        free = {id_: worker.offer() for id_, worker in workers}
        self._free = DeviceOffers(index, free)
        # Free now, or once the attempts that are ending have ended.
        self._free_soon = DeviceOffers(index, dict(free))
        self._holders = []
        for job in running:
            if job.attempt.is_ending:
                self._free_soon.release(job)
            else:
                self._holders.append(job)
        for job in running if plan.quotas else ():
            plan.held_devices[job.user] += job.attempt.device_count
        # The part of each user's quota that is held, or reserved for the user's waiting jobs.
        self._claimed = Counter(plan.held_devices)
        self._has_ending_jobs = len(self._holders) < len(running)
        self._yielding = Holders(self._holders)
        self._preemptor: Preemptor | None = None
        self._preemptions = 0
        # The first job of each group that waits for devices, in the priority that is being served.
        self._waiting: dict[QueueGroup, Job] = {}
        self._someone_waits = False
        # A job has started on a TPU host with further runs of chips, which the next pass counts.
        self._has_stale_offers = False

    def serve_in_order(self, jobs: Iterable[Job]) -> bool:
        """Serves the jobs of one priority. Returns whether the pass may go on."""
        self._waiting.clear()
        for job in jobs:
            if job.lacks_secrets:
                continue
            if (quota := self.plan.quotas.of(job.user)) is not None:
                self._serve_within(quota, job)
            elif job.demand in self.plan.blocked:
                self._note_blocked(job, job.demand)
            else:
                self._serve(job, job.demand)
            if len(self.plan.starts) == MAX_STARTS or self._has_stale_offers:
                return False
        return True

    def is_hopeless(self, job: Job) -> bool:
        """Whether serving its user's later jobs with the same demand would change nothing."""
        plan = self.plan
        if (quota := plan.quotas.of(job.user)) is None:
            return job.demand in plan.blocked and not job.lacks_secrets
        return job.user in plan.over_quota or job.demand.at_most(quota) in plan.unmeetable

    def _serve_within(self, quota: int, job: Job) -> None:
        """Serves a job within its user's quota. One that waits for the quota reserves nothing."""
        plan = self.plan
        if self.is_hopeless(job):
            return
        at_best = job.demand.at_most(quota)
        demand = job.demand.at_most(quota - self._claimed[job.user])
        if not self._capacity.can_meet(at_best):
            self._rule_out(job, at_best)
        elif not self._capacity.can_meet(demand):
            plan.over_quota[job.user] = job
        else:
            plan.within_quota.add(job.id)
            allocation = None if demand in plan.blocked else self._serve(job, demand)
            if not allocation:
                self._note_blocked(job, demand)
            # A waiting job claims quota too, or the user's small jobs could starve a large one.
            self._claimed[job.user] += allocation.device_count if allocation else demand.fewest

    def _serve(self, job: Job, demand: Demand) -> Allocation | None:
        """Starts the job, reserves devices for it or blocks it. Returns the devices, if any."""
        is_pausing = self._now < job.not_before
        if is_pausing:
            self.plan.valid_until = min(self.plan.valid_until, job.not_before)
            if job.failed_on:
                # Jobs behind it may borrow its devices, which shows whether a host is to blame.
                self._note_waiting(job)
                return None
        if allocation := self._free.fit_avoiding(demand, workers_to_avoid(job)):
            # Otherwise a job keeps its devices during its short pause after a failure.
            self._free.take(allocation)
            self._promise(allocation)
            if not is_pausing:
                overtaken = list(self._waiting.values())
                self.plan.starts.append(JobStart(job, allocation, self._someone_waits, overtaken))
                self.plan.held_devices[job.user] += allocation.device_count
                host = self._index.workers[allocation.worker_ids[0]]
                self._has_stale_offers = host.is_tpu and host.offer() < len(host.free_devices())
        elif not self._could_ever_meet(demand):
            self._rule_out(job, demand)
        elif allocation := self._fit_soon(demand) or self._preempt_for(job, demand):
            self._promise(allocation)
            self.plan.promised.add(job.id)
            self._note_waiting(job)
        else:
            self.plan.blocked[demand] = job.queue_key
            self._note_waiting(job)
        return allocation

    def _note_blocked(self, job: Job, demand: Demand) -> None:
        if demand not in self.plan.unmeetable:
            self._note_waiting(job)

    def find_room_to_grow(self, usage: Mapping[str, float]) -> None:
        if self.plan.is_partial or not self._free.total:
            return
        stopped = {job.id for job, _ in self.plan.stops}
        holders = [job for job in self._holders if job.demand.fewest < job.demand.most]
        holders.sort(key=lambda job: (-job.priority, usage.get(job.user, 0.0), job.turn))
        for job in holders:
            rounds = job.demand.rounds(job.attempt.device_count)
            if job.id in stopped or rounds == job.demand.rounds(job.demand.most):
                continue
            self._free.release(job)
            allocation = self._free.fit(self._demand_to_grow(job))
            if allocation and job.demand.rounds(allocation.device_count) < rounds:
                self._free.take(allocation)
                self._claimed[job.user] += allocation.device_count - job.attempt.device_count
                self.plan.growable[job.id] = job
            else:
                self._free.occupy(job)

    def _demand_to_grow(self, job: Job) -> Demand:
        if (quota := self.plan.quotas.of(job.user)) is None:
            return job.demand
        spare = 0 if job.user in self.plan.over_quota else quota - self._claimed[job.user]
        return job.demand.at_most(job.attempt.device_count + spare)

    def _could_ever_meet(self, demand: Demand) -> bool:
        # Many demands differ only above their minimum, so an answer for that serves them all.
        key = demand.fewest, demand.traits, demand.tensor
        if key not in self._meets_minimum:
            self._meets_minimum[key] = self._capacity.can_meet(demand.at_most(demand.fewest))
        return self._meets_minimum[key] or self._capacity.can_meet(demand)

    def _note_waiting(self, job: Job) -> None:
        self._someone_waits = True
        self._waiting.setdefault(job.group, job)

    def _rule_out(self, job: Job, demand: Demand) -> None:
        self.plan.blocked[demand] = job.queue_key
        self.plan.unmeetable.add(demand)

    def _promise(self, allocation: Allocation) -> None:
        """Reserves devices against the jobs further back, using those being vacated first."""
        self._free_soon.take(allocation)
        if self._preemptor:
            self._preemptor.offers.take(allocation)
        for id_ in allocation.worker_ids:
            self._free.add(id_, min(0, self._free_soon.by_worker[id_] - self._free.by_worker[id_]))

    def _fit_soon(self, demand: Demand) -> Allocation | None:
        is_vacating = self._has_ending_jobs or self.plan.stops
        return self._free_soon.fit(demand.minimum()) if is_vacating else None

    def _preempt_for(self, job: Job, demand: Demand) -> Allocation | None:
        if not self._yielding.any_yields_to(job):
            return None
        if self._preemptions == MAX_PREEMPTIONS:
            self.plan.is_partial = True
            return None
        if not self._preemptor:
            self._preemptor = Preemptor(self._free_soon, self._yielding, job.priority)
        if not (found := self._preemptor.preempt_for(job, demand)):
            return None
        allocation, victims = found
        self._preemptions += 1
        self.plan.preemptors.append(job)
        self.plan.stops += [(victim, _gave_way(victim, job)) for victim in victims]
        return allocation


def _gave_way(victim: Job, job: Job) -> Cause:
    is_outranked = job.priority > victim.priority
    why = "has a higher priority" if is_outranked else "was ahead of it in line"
    detail = f"It gave way to job {job.id}, which {why}."
    return Cause(job_pb2.OUTCOME_PREEMPTED, detail, uses_retry=is_outranked)
