"""ForkJob: gives a new job its own copy of a parent's checkpoint and history, and queues it."""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import time
from pathlib import Path

from quadriga.coordinator.api import bundles, checkpoints, grants, validation
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.api.lookup import find_by_request, find_job
from quadriga.coordinator.api.statuses import PreconditionError
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.model import lineage
from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.fork import Fork
from quadriga.coordinator.model.training import Checkpoint, Event, TrainingProgress
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state import jobs
from quadriga.coordinator.store import history_copy
from quadriga.coordinator.store.reader import StoreReader
from quadriga.v1 import job_pb2, spec_pb2
from quadriga.v1.job_service_pb2 import ForkJobRequest
from quadriga.wire import metric_names
from quadriga.wire.errors import InputError
from quadriga.wire.inheritance import INDEX, PARENT, Copied, Inheritance, inherit
from quadriga.wire.jobs.spec_message import spec_from_message
from quadriga.wire.security.homes import PRIVATE_FOLDER
from quadriga.wire.storage import Folder

# How far back the start of a divergence, or the newest value of a metric, is looked for.
RECENT_STEPS = 1_000

log = logging.getLogger(__name__)


async def fork(leader: Leader, settings: Settings, request: ForkJobRequest) -> Job:
    validation.check_id("request_id", request.request_id)
    if job := await _repeated(leader, request):
        return job
    user, most_queued = current_caller().name, settings.policy.max_queued_jobs
    parent = await find_job(leader, request.id)
    validation.check_not_expired(parent)
    validation.check_room_in_queue(leader.cluster, user, most_queued)
    spec = validation.completed_spec(request.spec if request.HasField("spec") else parent.spec)
    grants.check_granted(leader.cluster, user, spec)
    bundle = request.bundle_digest if request.HasField("bundle_digest") else parent.bundle_digest
    async with bundles.locked(leader, bundle):  # Refuses a missing one before the long copies.
        await leader.durable()
    step = await _step(leader, parent, spec, request)
    origin = await _origin(leader, parent, step, user)
    training = await _training(leader, parent, step)
    best_step = await _best_step(leader, parent, step)
    job_id = secrets.token_hex(6)
    location = f"{settings.checkpoint_root}/{job_id}"
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(checkpoints.discard, location)
        await _copy_checkpoints(parent, origin, training, location, best_step)
        # Until the job is stored, its rows count as a deleted job's, so a crash leaves none behind.
        async with leader.purge_lock:
            number = leader.cluster.next_turn()
            await _copy_history(leader, parent, number, origin)
            async with bundles.locked(leader, bundle):
                _check_unchanged(await find_job(leader, parent.id), origin)
                if job := await _repeated(leader, request):
                    return job
                validation.check_room_in_queue(leader.cluster, user, most_queued)
                training.add_event(_event(origin))
                job = jobs.submit(
                    leader.cluster,
                    time.time(),
                    job_id=job_id,
                    number=number,
                    spec=spec,
                    checkpoint_location=location,
                    bundle_digest=bundle,
                    request_id=request.request_id,
                    request_digest=validation.request_digest(request),
                    user=user,
                    home=str(settings.home or ""),
                    fork=origin,
                    training=training,
                )
                leader.cluster.changes.forks.add(number)
                undo.pop_all()
            await asyncio.shield(leader.durable())
    return job


async def _repeated(leader: Leader, request: ForkJobRequest) -> Job | None:
    if job := await find_by_request(leader, request.request_id):
        validation.check_same_user(request.request_id, job, current_caller().name)
        digest = validation.request_digest(request)
        validation.check_repeat(request.request_id, job.request_digest, digest, job)
    return job


async def _step(
    leader: Leader, parent: Job, spec: spec_pb2.JobSpec, request: ForkJobRequest
) -> int:
    step = newest = lineage.newest_step(parent)
    if request.HasField("step"):
        step = request.step
        if not 0 <= step <= newest:
            raise InputError(
                f"Job {parent.id} has no step {step}. Fork it at a step from 0 to {newest}."
            )
    elif lineage.has_diverged(parent):
        recent = range(max(1, newest - RECENT_STEPS), newest + 1)
        rows = await leader.read(StoreReader.history_at, parent.number, recent)
        step = lineage.step_before_divergence(rows)
    _check_has_steps_left(parent, spec, step, is_default=not request.HasField("step"))
    return step


def _check_has_steps_left(
    parent: Job, spec: spec_pb2.JobSpec, step: int, *, is_default: bool
) -> None:
    is_done = parent.state == job_pb2.JOB_STATE_SUCCEEDED and is_default
    has_same_epochs = (
        0 < spec.epochs <= parent.spec.epochs and spec.args_json == parent.spec.args_json
    )
    if is_done and has_same_epochs and step == parent.steps:
        raise InputError(
            f"Job {parent.id} has done its {parent.spec.epochs:g} epochs. Ask for more epochs, or "
            "fork it at an earlier --step."
        )
    if spec.steps and spec.steps < step + is_done:
        raise InputError(
            f"steps is {spec.steps}, and this fork of job {parent.id} begins after step {step}. "
            "Ask for more steps, or fork it at an earlier --step."
        )


async def _origin(leader: Leader, parent: Job, step: int, user: str) -> Fork:
    legs = lineage.legs_up_to(parent, step)
    rows = await leader.read(StoreReader.history_at, parent.number, [step])
    names = (metric_names.LOSS, metric_names.GRAD_NORM)
    return Fork(
        parent_id=parent.id,
        step=step,
        legs=legs,
        recorded={name: row.values[name] for row in rows for name in names if name in row.values},
        has_others_code=parent.user != user or bool(parent.fork and parent.fork.has_others_code),
        root_create_time=parent.fork.root_create_time if parent.fork else parent.create_time,
    )


async def _training(leader: Leader, parent: Job, step: int) -> TrainingProgress:
    """Sums up the parent's history as it was after `step`."""
    training = TrainingProgress(history_step=min(parent.training.history_step, step))
    count = min(parent.spec.diagnostics_every + 1, RECENT_STEPS)
    training.roll_back(
        step, await leader.read(StoreReader.history_before, parent.number, step, count)
    )
    if parent.training.skipped_steps:
        skipped = await leader.read(StoreReader.skipped_after, parent.number, 0)
        training.skipped_steps = sum(row.step <= step for row in skipped)
    return training


async def _best_step(leader: Leader, parent: Job, step: int) -> int:
    """The step of the checkpoint that was the parent's best after `step`, or 0."""
    best, every = parent.training.best_checkpoint, parent.spec.eval_every
    if not best or best.step <= step or not every:
        return best.step if best else 0
    retention, wanted = spec_from_message(parent.spec).retention, range(every, step + 1, every)
    lowest = (math.inf, 0)
    while wanted:
        rows, count = await leader.read(StoreReader.history, parent.number, wanted)
        lowest = min([lowest, *((retention.score(row.values), row.step) for row in rows)])
        wanted = wanted[count:]
    return lowest[1]


async def _copy_checkpoints(
    parent: Job, origin: Fork, training: TrainingProgress, location: str, best_step: int
) -> None:
    """Copies now, since the parent may prune or be deleted while the fork waits in the queue."""
    known = parent.training.checkpoint
    if not origin.step or not (known or parent.fork):
        return
    if not known and parent.fork and (pending := parent.fork.inheritance):
        origin.inheritance = pending._replace(step=min(pending.step, origin.step))
        return
    source = Inheritance(parent.checkpoint_location, origin.step, len(parent.attempts), best_step)
    try:
        copies = await asyncio.to_thread(_copy, source, location)
    except Exception as error:  # Each kind of bucket has errors of its own.
        log.info("A trainer will copy the checkpoint of job %s: %s", parent.id, error)
        await checkpoints.discard(location)
        origin.inheritance = source
        origin.saved_step = known.step if known and known.step <= origin.step else 0
        return
    for step, path in copies:
        origin.saved_step, training.checkpoint = step, Checkpoint(step, path, time.time())
        if step == best_step:
            training.best_checkpoint = Checkpoint(step, path, time.time())


def _copy(source: Inheritance, location: str) -> list[Copied]:
    """Raises if the storage is the workers' alone, which a cluster is free to arrange."""
    if not {"attempts", INDEX, PARENT}.intersection(Folder.at(source.location).names()):
        raise OSError(f"The coordinator finds nothing in {source.location}.")
    if "://" not in location:
        if "://" not in source.location and Path(source.location).stat().st_uid != os.getuid():
            raise OSError("The workers run as another user, who could not write to the copy.")
        Path(location).parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    return inherit(source, location)


async def _copy_history(leader: Leader, parent: Job, number: int, origin: Fork) -> None:
    keys, _ = await leader.read(StoreReader.media_keys, parent.number, 0)
    media_steps = sorted({step for step, _ in keys if step <= origin.step})
    digests = {leg.bundle_digest for leg in origin.legs} - {""}
    for batch in history_copy.batches(parent.number, number, origin.step, media_steps, digests):
        await leader.write(batch)


def _check_unchanged(parent: Job, origin: Fork) -> None:
    validation.check_not_expired(parent)
    is_behind = lineage.newest_step(parent) < origin.step
    if is_behind or lineage.legs_up_to(parent, origin.step) != origin.legs:
        message = f"Job {parent.id} went back to a checkpoint while it was forked. Try again."
        raise PreconditionError("PARENT_ROLLED_BACK", message)


def _event(origin: Fork) -> Event:
    message = f"Forked from job {origin.parent_id} at step {origin.step}."
    return Event(job_pb2.JOB_EVENT_KIND_FORKED, origin.step, time.time(), message)
