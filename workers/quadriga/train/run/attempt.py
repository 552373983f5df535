"""One attempt at a job, from its newest checkpoint to its last step or a stop."""

import contextlib

from quadriga.train.analysis import flops
from quadriga.train.checkpoints import journal, media_journal
from quadriga.train.checkpoints.saver import Saver, checkpoint_message
from quadriga.train.core.gang import Gang
from quadriga.train.core.task import Task
from quadriga.train.reporting.history import job_event
from quadriga.train.reporting.observer import Observer, all_of
from quadriga.train.reporting.trackers import TrackedRun, open_trackers
from quadriga.train.run import oom_advice
from quadriga.train.run.assignment import Attempt
from quadriga.train.run.early_stopping import EarlyStopping
from quadriga.train.run.ending import run_to_end
from quadriga.train.run.legs import while_replaying
from quadriga.train.run.loop import Loop
from quadriga.train.run.preparation import Preparation, Prepared
from quadriga.train.run.stop_request import StopRequest
from quadriga.train.run.unsent import Unsent, find_unsent
from quadriga.train.run.versions import imported_versions
from quadriga.train.step.trainer import Trainer
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.jobs.spec import JobSpec
from quadriga.wire.step_blocks import records_of


def run_attempt(
    task: Task, spec: JobSpec, attempt: Attempt, gang: Gang, caller: Observer, stop: StopRequest
) -> tuple[Trainer, bool]:
    """Returns the trainer, and whether every step ran. `caller` observes for the agent or fit."""
    if attempt.leg and attempt.replay_until:
        caller = while_replaying(caller, attempt.leg)
    with (
        oom_advice.advising(task, spec, gang.devices) as on_weights,
        contextlib.ExitStack() as cleanup,
    ):
        prepared = Preparation(attempt, gang, caller, stop, cleanup, on_weights).run(task, spec)
        return prepared.trainer, _train(prepared, attempt, gang, caller, stop)


def _train(
    prepared: Prepared, attempt: Attempt, gang: Gang, caller: Observer, stop: StopRequest
) -> bool:
    trainer, store, stored = prepared.trainer, prepared.store, prepared.stored
    spec, unsent = trainer.plan.spec, Unsent()
    if store and stored:
        unsent = find_unsent(store, stored, attempt, trainer.plan, gang.is_leader)
    trackers = []
    if gang.is_leader and not attempt.replay_until:
        trackers += open_trackers(_tracked_run(spec, attempt, unsent.complete_step, caller, stop))
    observer, saver = _observer(prepared, attempt, gang, caller, trackers)
    with contextlib.closing(observer):
        observer.on_activity("compile")
        observer.on_start(_started(prepared, gang))
        unsent.send(caller)
        early = _early_stopping(prepared, saver, gang, caller)
        loop = Loop(trainer, gang, observer, saver, stop, early, attempt.replay_until)
        step, checked = prepared.manifest.step, prepared.streaming.checked
        finished = run_to_end(
            lambda: checked(loop.run(step, unsent.unevaluated)), observer, gang.size
        )
        if spec.track:
            gang.gather(0)  # A rank that left while the leader waits for a tracker would crash it.
        return finished


def _observer(
    prepared: Prepared, attempt: Attempt, gang: Gang, caller: Observer, trackers: list[Observer]
) -> tuple[Observer, Saver | None]:
    """Joins all that watch the run. The saver is one of them, and tells the others of its saves."""
    store, streaming = prepared.store, prepared.streaming
    if not store:
        return all_of(caller, streaming, *trackers), None
    others: list[Observer] = [streaming]
    if gang.is_leader:
        others.append(journal.Journal(store, keeps_all=attempt.is_fit))
        others.append(media_journal.MediaJournal(store, keeps_all=attempt.is_fit))
    # Trackers close last, since the save under way may still have to tell them of its end.
    others += trackers
    told, arrays = all_of(caller, *others), prepared.trainer.arrays()
    saver = Saver(store, gang, told, arrays, prepared.manifest, streaming.saved_at)
    return all_of(caller, saver, *others), saver


def _early_stopping(
    prepared: Prepared, saver: Saver | None, gang: Gang, caller: Observer
) -> EarlyStopping:
    store, stored = prepared.store, prepared.stored
    early = EarlyStopping(prepared.trainer, saver, stored.manifest.early_stopping if stored else {})
    if prepared.takes_over and store and stored:
        note = early.take_over(stored, store.best, gang)
        if note and gang.is_leader:
            caller.on_event(job_event(job_pb2.JOB_EVENT_KIND_WARNING, 0, note))
    return early


def _tracked_run(
    spec: JobSpec, attempt: Attempt, history_step: int, caller: Observer, stop: StopRequest
) -> TrackedRun:
    root, number, leg = attempt.location, attempt.number, attempt.leg
    return TrackedRun(
        spec=spec,
        job_id=attempt.job_id,
        attempt=number,
        folder=root,
        is_folder_kept=bool(root) and attempt.is_location_kept,
        forked_from=(leg.parent, leg.after_step) if leg else None,
        history_step=history_step,
        read_steps=lambda steps: records_of(journal.read(root, steps, number) if root else []),
        read_media=lambda steps: media_journal.read(root, steps, number) if root else [],
        caller=caller,
        is_stopping=stop.is_set,
    )


def _started(prepared: Prepared, gang: Gang) -> trainer_pb2.Started:
    plan, store = prepared.trainer.plan, prepared.store
    tokens = plan.task.tokens_per_example
    peak = flops.PEAK_FLOPS_PER_SECOND.get(gang.devices[0].device_kind)
    setup = job_pb2.TrainingSetup(
        microbatch_size=plan.parallel.microbatching.microbatch_size,
        trained_parameters=plan.trained_numbers,
        tokens_per_step=tokens * plan.spec.batch_size if tokens else None,
        flops_per_step=plan.flops_per_step or None,
        peak_flops_per_second=peak * len(gang.devices) if peak else None,
        has_collectives=plan.model.has_collectives,
        steps=plan.spec.steps,
        epochs=plan.epochs,
        init_from=prepared.init_from,
    )
    return trainer_pb2.Started(
        restored_step=prepared.manifest.step,
        setup=setup,
        checkpoint=checkpoint_message(prepared.stored),
        best_checkpoint=checkpoint_message(store.best if store else None),
        versions=imported_versions(),
        device_kind=gang.devices[0].device_kind,
    )
