"""Says why a queued job waits. The sentences are made on request and never stored."""

import math
from collections import Counter
from collections.abc import Collection

from quadriga.coordinator.model.accounts import Accounts
from quadriga.coordinator.model.demand import Demand
from quadriga.coordinator.model.entities import Job, Worker, WorkerKind, worker_state_name
from quadriga.coordinator.scheduler.line import Line
from quadriga.coordinator.scheduler.plan import SchedulingPlan
from quadriga.v1 import job_pb2, worker_pb2


def wait_reason(
    job: Job, plan: SchedulingPlan, workers: Collection[Worker], ahead: str, now: float
) -> str:
    """`ahead` is from `who_is_ahead`."""
    quota = plan.quotas.of(job.user)
    demand = job.demand if quota is None else job.demand.at_most(quota)
    if demand.most < demand.fewest:
        return f"It needs {_devices(demand.fewest)}, and {_quota(job, quota)}. Ask for fewer."
    if demand in plan.unmeetable:
        if demand not in plan.reasons:
            plan.reasons[demand] = _why_unmeetable(demand, workers)
        also = f" Also, {_quota(job, quota)}." if demand != job.demand else ""
        return plan.reasons[demand] + also
    if plan.waits_for_quota(job):
        held = plan.held_devices[job.user]
        others = ", and others of them wait ahead of it" * (held + demand.fewest <= (quota or 0))
        return (
            f"Waiting for {_devices(demand.fewest)}: {_quota(job, quota)}. That user's jobs hold "
            f"{held}{others}."
        )
    if now < job.not_before:
        return _why_pausing(job, now)
    if job.id in plan.promised:
        return "Waiting for other jobs to save and leave the devices that it will get."
    if demand in plan.blocked or quota is not None:
        held_by_others = "other jobs hold the ones that suit it"
        return f"Waiting for {_devices(demand.fewest)}: {held_by_others}. {ahead}".rstrip()
    return ahead or "It is about to be scheduled."


def who_is_ahead(job: Job, position: int, line: Line, plan: SchedulingPlan) -> str:
    """Names the first job of another user that is ahead and could run, and says why it is ahead."""
    for other in line.heads_before(position):
        is_stuck = other.lacks_secrets or other.demand in plan.unmeetable
        if other.user != job.user and not is_stuck and not plan.waits_for_quota(other):
            break
    else:
        return ""
    ours, theirs = job.user or "its user", other.user or "a user without a token"
    start = f"Job {other.id} of {theirs} is ahead of it"
    if other.priority > job.priority:
        return f"{start}, with a higher priority."
    used, used_by_other = line.usage.get(job.user, 0.0), line.usage.get(other.user, 0.0)
    if used_by_other < used:
        why = "by fair share"
    elif other.turn in line.moved_up:
        why = "since a single job goes before trials"
    elif other.turn in line.keeping_place:
        why = "since it keeps its place"
    else:
        why = "since users with about equal shares take turns"
    return (
        f"{start}, {why}: of late, {theirs} has used {_rounded(used_by_other)} device-seconds "
        f"and {ours} {_rounded(used)}."
    )


def missing_grant(job: Job, accounts: Accounts) -> str:
    if not job.lacks_secrets and job.priority == job.spec.priority:
        return ""
    secrets = (*job.spec.secrets, *job.spec_to_run.secrets)
    missing = accounts.ungranted(job.user, job.spec.priority, secrets)
    effect = "It cannot start" if missing.secrets else f"Its priority counts as {job.priority}"
    return (
        f"{effect}, since {job.user} has no grant for {missing}. An admin can give it with "
        f"`{missing.command(job.user)}`."
    )


def _rounded(number: float) -> str:
    """Keeps two digits, so that the sentence does not change with every second."""
    return f"{float(f'{number:.2g}'):,.{int(0 < number < 10)}f}"


def _quota(job: Job, quota: int | None) -> str:
    return f"the quota of {job.user or 'its user'} is {quota}"


def _why_pausing(job: Job, now: float) -> str:
    if (cause := job.attempt.cause) and cause.outcome == job_pb2.OUTCOME_STORAGE_FAULT:
        # No countdown here: the pause is long, and `watch` would print a line for each second.
        seconds = round(job.not_before - job.queued_time)
        return f"Its storage failed. It is tried again after a pause of {seconds} s."
    return f"Its last attempt failed. It starts again in {math.ceil(job.not_before - now)} s."


def _why_unmeetable(demand: Demand, workers: Collection[Worker]) -> str:
    if not workers:
        return "No worker has joined. Start one with `quadriga worker`."
    suitable = [worker for worker in workers if demand.traits <= worker.traits]
    if not suitable:
        absent = demand.traits.difference(*(worker.traits for worker in workers))
        return f"No worker has {' and '.join(sorted(absent or demand.traits))}."
    ready = [worker for worker in suitable if worker.takes_jobs]
    unready = _count_states([worker for worker in suitable if not worker.takes_jobs])
    unhealthy = (w for w in suitable if w.state == worker_pb2.WORKER_STATE_UNHEALTHY)
    example = next((f" Worker {worker.id}: {worker.unhealthy_reason}" for worker in unhealthy), "")
    if not ready:
        return f"No suitable worker is ready: {unready}.{example}"
    reason = f"It needs {_devices(demand.fewest)}, {_shortfall(demand, ready)}."
    return f"{reason} Other suitable workers: {unready}.{example}" if unready else reason


def _shortfall(demand: Demand, ready: list[Worker]) -> str:
    devices: Counter[WorkerKind] = Counter()
    for worker in ready:
        devices[worker.kind] += worker.device_count
    [(kind, most)] = devices.most_common(1)
    if devices.total() < demand.fewest:
        return f"and the suitable workers that are ready have {devices.total()}"
    if kind.platform == "tpu":
        return (
            "which no single TPU host or complete slice matches: a host gives 1, 2, 4 or 8 "
            "devices, and a slice is taken whole"
        )
    if most < demand.fewest:
        return f"and workers of one platform, device kind and JAX version have at most {most}"
    return "which cannot be taken in equal shares from the suitable workers that are ready"


def _count_states(workers: list[Worker]) -> str:
    states = Counter(
        "not heard from since the coordinator started"
        if worker.state == worker_pb2.WORKER_STATE_READY
        else worker_state_name(worker.state)
        for worker in workers
    )
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items()))


def _devices(count: int) -> str:
    return f"{count} device{'s' * (count != 1)}"
