"""Takes a fork to its step, if its parent did not save that step.

Each leg of the parent is replayed by attempts of the fork, with that leg's bundle and settings,
into the fork's own folder. A trainer whose checkpoint lies outside its leg only reports that and
leaves, so a wrong guess about the folder costs one short attempt. The first attempt is such a one
on purpose: it tries the fork's own code, whose errors would otherwise wait for the replay's end.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from quadriga.coordinator.model.accounts import Accounts
from quadriga.coordinator.model.demand import demand_of
from quadriga.coordinator.model.entities import Job, Worker
from quadriga.coordinator.model.fork import Leg
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import spec_pb2
from quadriga.wire.jobs.spec_message import set_fields


def choose_next(cluster: Cluster, job: Job) -> None:
    """Decides what the job's next attempt runs. Call it only while the job is not in the queue."""
    if (fork := job.fork) and any(attempt.started for attempt in job.attempts):
        leg = next((leg for leg in fork.legs if leg.last_step > fork.saved_step), None)
        workers = [w for w in cluster.workers.values() if w.has_called and not w.lost]
        leg = leg and _without_ungranted_secrets(leg, cluster.accounts, job.user)
        fork.replay = leg and _fitted(leg, job.spec, workers, cluster.quotas.of(job.user))
        job.redefine(job.spec, job.turn)


def shortfall(job: Job) -> str | None:
    """The error for a replay that has ended well and yet early. It would do so again and again."""
    fork = job.fork
    if fork and (leg := fork.replay) and leg.after_step <= fork.saved_step < leg.last_step:
        return f"Training ended at step {fork.saved_step}, before step {leg.last_step}."
    return None


def failure(job: Job, error: str) -> str:
    """Says that the error is from the parent's code, and how to do without that."""
    if not job.fork or not job.attempt.is_replay:
        return error
    parent, saved = job.fork.parent_id, job.fork.saved_step
    instead = f"this job with --step {saved}" if saved else f"job {parent} at a step that it saved"
    return (
        f"{error.rstrip()}\nThat was while replaying job {parent} up to step {job.fork.step}, with "
        f"its own code and settings. To do without the replay, fork {instead}."
    )


def _without_ungranted_secrets(leg: Leg, accounts: Accounts, user: str) -> Leg:
    """A replay runs in the fork's job, so the parent's grants must not reach it."""
    named = spec_pb2.JobSpec(**leg.spec).secrets
    if not (missing := accounts.ungranted(user, 0, named).secrets):
        return leg
    secrets = [name for name in named if name not in missing]
    return msgspec.structs.replace(leg, spec=leg.spec | {"secrets": secrets})


def _fitted(leg: Leg, own: spec_pb2.JobSpec, workers: list[Worker], quota: int | None) -> Leg:
    """Keeps the leg's devices, which give its very bits, unless the cluster lacks them."""
    first = spec_pb2.JobSpec(**leg.spec)
    # The parent's code gets no secret that it did not name.
    secrets = [name for name in first.secrets if name in own.secrets]
    own_needs: dict[str, Any] = {"secrets": secrets, "resources": own.resources}
    moved = spec_pb2.JobSpec(**leg.spec | own_needs)
    tensor = first.parallelism.tensor or 1
    most = first.resources.devices if quota is None else min(first.resources.devices, quota)
    for spec in (first, moved):
        traits = demand_of(spec).traits
        offered = [worker.device_count for worker in workers if traits <= worker.traits]
        for count in range(most - most % tensor, 0, -tensor):
            divides = not leg.has_collectives or spec.batch_size % (count // tensor) == 0
            if divides and _can_place(count, tensor, offered):
                spec.resources.ClearField("min_devices")
                spec.resources.ClearField("max_devices")
                spec.resources.devices = count
                return msgspec.structs.replace(leg, spec=set_fields(spec))
    return leg  # No worker is there yet, so it waits as any job would.


def _can_place(devices: int, tensor: int, offered: Iterable[int]) -> bool:
    """A gang takes equally many devices from each of its workers."""
    by_size = enumerate(sorted(offered, reverse=True), 1)
    return any(devices % (n * tensor) == 0 and devices // n <= size for n, size in by_size)
