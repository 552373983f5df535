"""One attempt at a job, from its newest checkpoint to its last step or a stop."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from quadriga.train.analysis import flops
from quadriga.train.checkpoints import journal
from quadriga.train.checkpoints.continuity import same_training
from quadriga.train.checkpoints.continuity.metadata import (
    check_continues,
    check_data,
    first_weights,
    manifest_for,
    resolve_init_from,
    task_to_resume,
)
from quadriga.train.checkpoints.format import Manifest
from quadriga.train.checkpoints.parts import DamagedCheckpointError, UnreadableCheckpointError
from quadriga.train.checkpoints.policy import CheckpointId
from quadriga.train.checkpoints.resuming import Restored, claim_together, newest_sound
from quadriga.train.checkpoints.saver import Saver
from quadriga.train.checkpoints.store import CheckpointStore, StorageError, StoredCheckpoint
from quadriga.train.core.gang import Gang
from quadriga.train.core.storage import Folder
from quadriga.train.core.task import Task
from quadriga.train.parallel.mesh import local_positions
from quadriga.train.planning.init import InitialModel
from quadriga.train.planning.plan import Plan, make_plan
from quadriga.train.reporting.history import StepRecord
from quadriga.train.reporting.reporter import Reporter
from quadriga.train.reporting.tensorboard import TensorBoardWriter
from quadriga.train.run import lint, oom_advice
from quadriga.train.run.loop import Loop, StopRequest, is_evaluation_due
from quadriga.train.step.multi_step import most_steps_per_dispatch
from quadriga.train.step.trainer import Trainer
from quadriga.v1 import job_pb2
from quadriga.wire.jobs.spec import BUILT_IN_TASKS, JobSpec


@dataclass(frozen=True)
class Attempt:
    number: int
    location: Folder | None
    """Where its checkpoints go, if anywhere."""
    history_step: int = 0
    """Whoever listens has the history up to here."""
    reported: CheckpointId | None = None
    """The newest checkpoint that the job is known to have had."""
    is_fit: bool = False
    """No coordinator keeps the job's settings and history, so its folder has to."""


def run_attempt(
    task: Task, spec: JobSpec, attempt: Attempt, gang: Gang, reporter: Reporter, stop: StopRequest
) -> tuple[Trainer, bool]:
    """Returns the trainer, and whether every step ran."""
    with oom_advice.advising(task, spec, gang.devices):
        return _run(task, spec, attempt, gang, reporter, stop)


def _run(
    task: Task, spec: JobSpec, attempt: Attempt, gang: Gang, reporter: Reporter, stop: StopRequest
) -> tuple[Trainer, bool]:
    root = attempt.location
    store = CheckpointStore(root, attempt.number, spec.checkpoint) if root else None
    stored, saved = (store and _restore(store, attempt, gang, reporter)) or (None, None)
    if stored:
        check_continues(spec, stored)
        if attempt.is_fit:
            same_training.check_settings(spec, stored)
        task = task_to_resume(task, stored.manifest)
    plan, initial = make_plan(
        task,
        spec,
        len(gang.devices),
        microbatch_size=stored.manifest.microbatch_size if stored else None,
        saved_names=saved["model"].keys() if saved else None,
        own_devices=local_positions(gang.devices),
        # Tracing is quicker, but would spoil any array that a user's init keeps in a cache.
        needs_values=spec.task not in BUILT_IN_TASKS or not (stored or spec.init_from),
    )
    warn = functools.partial(reporter.event, job_pb2.JOB_EVENT_KIND_WARNING, 0)
    data = check_data(plan, stored, gang, warn) if store else {}
    programs = same_training.programs_of(plan, initial) if store and attempt.is_fit else {}
    if stored and programs and (note := same_training.check_programs(programs, stored, spec.steps)):
        warn(note)
    if gang.is_leader:
        for warning in _warnings(plan, initial, stored):
            warn(warning)
    setup = _setup(plan, gang)
    most_steps = most_steps_per_dispatch(plan, gang.devices[0].platform, gang.size)
    trainer = Trainer(plan, initial, gang.devices, most_steps)
    unsent: list[StepRecord] = []
    if store and stored and saved:
        with _reading(store.root):
            trainer.load(saved, stored.folder.url, stored.manifest.job["precision"])
            unsent = _unsent_history(store, attempt, stored.id.step)
    else:
        source = resolve_init_from(spec, gang)
        setup.init_from = source or ""
        first = first_weights(task, dataclasses.replace(spec, init_from=source), gang, warn)
        with _reading(Folder.at(source)) if source else contextlib.nullcontext():
            trainer.start(gang, *first)
        del first
    del initial, saved
    reporter.started(setup, stored, store.best if store else None)
    step = stored.id.step if stored else 0
    unevaluated = _resend_history(trainer, attempt, stored, unsent, reporter) if stored else None

    with contextlib.ExitStack() as cleanup:
        saver, board = None, None
        if store:
            manifest = dataclasses.replace(manifest_for(plan, step, data), programs=programs)
            saver = Saver(
                store, gang, reporter, trainer.arrays(), manifest, keeps_history=attempt.is_fit
            )
            cleanup.callback(saver.close)
            if spec.tensorboard and gang.is_leader:
                board = TensorBoardWriter(
                    store.root / "tensorboard", attempt.number, step - bool(unevaluated)
                )
                cleanup.callback(board.close)
        loop = Loop(trainer, gang, reporter, saver, stop, board.write if board else lambda _: None)
        return trainer, loop.run(step, unevaluated)


def _restore(
    store: CheckpointStore, attempt: Attempt, gang: Gang, reporter: Reporter
) -> Restored | None:
    def report_damage(step: int, message: str) -> None:
        reporter.event(job_pb2.JOB_EVENT_KIND_CHECKPOINT_DAMAGED, step, message)

    with _reading(store.root):
        has_trained = bool(attempt.reported or attempt.history_step)
        claim_together(store, gang, has_trained=has_trained, is_fit=attempt.is_fit)
        return newest_sound(store, gang, attempt.reported, report_damage)


@contextlib.contextmanager
def _reading(folder: Folder) -> Iterator[None]:
    """Trouble with the storage is not the job's fault, and the next attempt may be spared it."""
    try:
        yield
    except (UnreadableCheckpointError, DamagedCheckpointError) as error:
        raise StorageError(str(error)) from error
    except OSError as error:
        raise StorageError(f"The checkpoints in {folder.url} cannot be used: {error}") from error


def _warnings(plan: Plan, initial: InitialModel, stored: StoredCheckpoint | None) -> list[str]:
    if stored is None:
        lint.check_evaluation(plan, initial.leaves)
        has_values = initial.has_values and not plan.spec.parallelism.is_sharded
        return lint.find_warnings(plan, initial.leaves, has_values=has_values)
    return _rate_is_spent(plan, stored.manifest)


def _rate_is_spent(plan: Plan, manifest: Manifest) -> list[str]:
    optimizer = plan.spec.optimizer
    end = optimizer.schedule_steps or 0
    decays_to_zero = optimizer.schedule != "constant" and not optimizer.final_fraction
    if plan.task.optimizer is None and decays_to_zero and end <= manifest.step < plan.spec.steps:
        return [f"The learning rate has been 0 since step {end}, so further steps change nothing."]
    return []


def _setup(plan: Plan, gang: Gang) -> job_pb2.TrainingSetup:
    tokens = plan.task.tokens_per_example
    peak = flops.PEAK_FLOPS_PER_SECOND.get(gang.devices[0].device_kind)
    return job_pb2.TrainingSetup(
        microbatch_size=plan.microbatching.microbatch_size,
        trained_parameters=sum(math.prod(plan.partitions[name].shape) for name in plan.trained),
        tokens_per_step=tokens * plan.microbatching.batch_size if tokens else None,
        flops_per_step=plan.flops_per_step or None,
        peak_flops_per_second=peak * len(gang.devices) if peak else None,
        has_collectives=plan.has_collectives,
    )


def _unsent_history(store: CheckpointStore, attempt: Attempt, step: int) -> list[StepRecord]:
    steps = range(min(attempt.history_step + 1, step), step + 1)
    records = journal.read(store.root, steps, attempt.number - 1)
    store.claim.check()  # An empty mount point reads as an empty history.
    return records


def _resend_history(
    trainer: Trainer,
    attempt: Attempt,
    stored: StoredCheckpoint,
    records: list[StepRecord],
    reporter: Reporter,
) -> StepRecord | None:
    """Returns the restored step's record instead of sending it, if its evaluation is owed."""
    step = stored.id.step
    unevaluated = None
    is_owed = is_evaluation_due(trainer, step) and not stored.manifest.evaluation
    if is_owed and records and records[-1].step == step and attempt.history_step < step:
        unevaluated = records.pop()
    reporter.add([record for record in records if record.step > attempt.history_step])
    return unevaluated
