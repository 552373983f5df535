"""Takes an attempt up to its first step: restores, plans, checks, and places the state."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import NoReturn

from quadriga.train.checkpoints.continuity import metadata, same_training
from quadriga.train.checkpoints.continuity.data_succession import following_plain_data
from quadriga.train.checkpoints.continuity.first_model import FirstModel
from quadriga.train.checkpoints.format import Manifest
from quadriga.train.checkpoints.resuming import Restored, claim_together, newest_sound, reading
from quadriga.train.checkpoints.saver import checkpoint_message
from quadriga.train.checkpoints.store import CheckpointStore, StoredCheckpoint
from quadriga.train.core.arrays import Weights
from quadriga.train.core.gang import Gang
from quadriga.train.core.task import Task
from quadriga.train.data.position import START
from quadriga.train.parallel.mesh import local_positions
from quadriga.train.planning.init import InitialModel, computed_model
from quadriga.train.planning.plan import Plan, make_plan
from quadriga.train.planning.pretrained import check_stays_saved, left_out_warning
from quadriga.train.reporting.history import job_event
from quadriga.train.reporting.observer import Observer
from quadriga.train.run import eval_checks, legs, lint
from quadriga.train.run.assignment import Attempt
from quadriga.train.run.early_stopping import has_stopped
from quadriga.train.run.kept_init import kept_or_computed_model
from quadriga.train.run.precomputing import Precomputing
from quadriga.train.run.stop_request import StopRequest
from quadriga.train.run.streaming import Streaming
from quadriga.train.step.multi_step import most_steps_per_dispatch
from quadriga.train.step.trainer import Trainer
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.inheritance import INDEX, inherit
from quadriga.wire.jobs.spec import BUILT_IN_TASKS, JobSpec
from quadriga.wire.storage import Folder


@dataclass(frozen=True)
class Prepared:
    trainer: Trainer
    streaming: Streaming
    store: CheckpointStore | None
    stored: StoredCheckpoint | None
    """The checkpoint that it goes on from."""
    takes_over: bool
    """That checkpoint is a parent's, so anything but the model's shapes may differ."""
    manifest: Manifest
    """What the attempt's own checkpoints will record."""
    init_from: str
    """The checkpoint whose weights this attempt has taken, if any."""


@dataclass(frozen=True)
class Preparation:
    attempt: Attempt
    gang: Gang
    caller: Observer
    stop: StopRequest
    cleanup: contextlib.ExitStack
    on_weights: Callable[[Weights], None]
    """Is told of the weights that the state is made from, before they take any memory."""

    def run(self, task: Task, spec: JobSpec) -> Prepared:
        """Raises OutsideLegError if other code has to go on from the newest checkpoint."""
        store, restored = self._restore(spec)
        stored, leg = restored.stored if restored else None, self._leg
        step = stored.id.step if stored else 0
        if not leg.goes_on_from(step):
            self._leave(task, spec, stored)
        takes_over = bool(stored) and step == leg.after_step
        if stored:
            metadata.check_continues(spec, stored, is_fork=takes_over)
            if self.attempt.is_fit and not takes_over:
                same_training.check_settings(spec, stored)
        plan, initial = self._plan(task, spec, stored.manifest if stored else None)
        if stored:
            plan = following_plain_data(plan, stored.manifest, self.gang, self._warn)
        streaming = self._open_streams(plan)
        manifest = self._check(plan, initial, stored, takes_over)
        on_progress = functools.partial(self.caller.on_phase, trainer_pb2.PHASE_PREPARING)
        streaming.start(stored, self._warn, on_progress, is_fork=takes_over)
        most_steps = most_steps_per_dispatch(plan, self.gang.devices[0].platform, self.gang.size)
        trainer = Trainer(plan, initial, self.gang.devices, most_steps, self.attempt.programs)
        steps = range(step + 1, (leg.replay_until or plan.spec.steps) + 1)
        source, first = self._place_state(trainer, initial, restored, takes_over, steps)
        manifest = replace(manifest, first_model=asdict(first) if first else {})
        if self.attempt.is_fit:
            manifest = replace(manifest, init_from=stored.manifest.init_from if stored else source)
        return Prepared(trainer, streaming, store, stored, takes_over, manifest, source)

    @property
    def _leg(self) -> legs.Leg:
        return self.attempt.leg or legs.Leg(after_step=0)

    def _warn(self, message: str) -> None:
        self.caller.on_event(job_event(job_pb2.JOB_EVENT_KIND_WARNING, 0, message))

    def _restore(self, spec: JobSpec) -> tuple[CheckpointStore | None, Restored | None]:
        attempt, leg, root = self.attempt, self._leg, self.attempt.location
        if not root:
            return None, None

        def report_damage(step: int, message: str) -> None:
            kind = job_pb2.JOB_EVENT_KIND_CHECKPOINT_DAMAGED
            self.caller.on_event(job_event(kind, step, message))

        store = CheckpointStore(root, attempt.number, spec.retention, leg.after_step)
        # A fork has a history before it has trained.
        has_trained = bool(attempt.reported or (attempt.history_step and not attempt.leg))
        with reading(root):
            claim_together(store, self.gang, has_trained=has_trained, is_fit=attempt.is_fit)
            if leg.inheritance and self.gang.is_leader and INDEX not in root.names():
                inherit(leg.inheritance, root.url)
            return store, newest_sound(store, self.gang, attempt.reported, report_damage)

    def _leave(self, task: Task, spec: JobSpec, stored: StoredCheckpoint | None) -> NoReturn:
        """Reports the newest checkpoint. A fork's own code is tried first: a replay may be long."""
        root, step = self.attempt.location, stored.id.step if stored else 0
        if root and not self._leg.replay_until:
            with reading(root):
                parents = stored.manifest if stored else legs.parents_manifest(root)
            plan, initial = self._plan(task, spec, parents, is_trial=True)
            self._open_streams(plan)  # So that they are closed.
            if parents:
                metadata.check_task(plan.task, parents, is_trial=True)
                check_stays_saved(plan.task, plan.model.layout, parents.tilings["model"])
                legs.check_same_model(parents, initial.leaves)
            if self.gang.is_leader:
                _check_new_code(plan, initial)  # Its warnings come when the fork takes over.
        checkpoint = checkpoint_message(stored)
        self.caller.on_start(trainer_pb2.Started(restored_step=step, checkpoint=checkpoint))
        raise legs.OutsideLegError(step)

    def _plan(
        self, task: Task, spec: JobSpec, saved: Manifest | None, *, is_trial: bool = False
    ) -> tuple[Plan, InitialModel]:
        """For a trial, `saved` is of another step than the one that the job will go on from."""
        devices, microbatch_size = len(self.gang.devices), self._leg.microbatch_size
        if saved:
            task = metadata.task_to_resume(task, saved)
            microbatch_size = legs.kept_microbatch_size(saved, spec, devices)
        programs, compute_model = self.attempt.programs, computed_model
        if programs and spec.task in BUILT_IN_TASKS:
            compute_model = functools.partial(kept_or_computed_model, programs)
        return make_plan(
            task,
            spec,
            devices,
            microbatch_size=microbatch_size,
            saved_names=saved.array_names if saved else None,
            origin=saved.position if saved and not is_trial else START,
            own_devices=local_positions(self.gang.devices),
            # Tracing is quicker, but would spoil any array that a user's init keeps in a cache.
            needs_values=spec.task not in BUILT_IN_TASKS or not (saved or spec.init_from),
            compute_model=compute_model,
        )

    def _open_streams(self, plan: Plan) -> Streaming:
        streaming = Streaming(plan, self.gang, self.stop)
        self.cleanup.callback(streaming.close)
        return streaming

    def _check(
        self, plan: Plan, initial: InitialModel, stored: StoredCheckpoint | None, takes_over: bool
    ) -> Manifest:
        """Checks the data and the code, and returns what checkpoints record of them."""
        data, programs = {}, {}
        if self.attempt.location:
            data = metadata.check_data(plan, stored, self.gang, self._warn, is_fork=takes_over)
        if self.attempt.is_fit:
            programs = same_training.programs_of(plan, initial)
        if programs and stored and not takes_over:
            has_ended = has_stopped(plan.spec.early_stopping, stored.manifest.early_stopping)
            if note := same_training.check_programs(programs, stored, plan.spec.steps, has_ended):
                self._warn(note)
        if self.gang.is_leader:
            is_new = not stored or (takes_over and not self._leg.replay_until)
            for warning in _warnings(plan, initial, stored, is_new=is_new):
                self._warn(warning)
        return metadata.manifest_for(plan, stored.id.step if stored else 0, data, programs)

    def _place_state(
        self,
        trainer: Trainer,
        initial: InitialModel,
        restored: Restored | None,
        takes_over: bool,
        steps: range,
    ) -> tuple[str, FirstModel | None]:
        """Starts or restores the state, and fills in any `Precomputed` data for these `steps`.

        Returns the checkpoint that `init_from` has led to, and the model that such data is from.
        """
        source = ""

        def place() -> tuple[str, set[str]]:
            nonlocal source
            if restored:
                self._load(trainer, restored, takes_over)
                return restored.stored.folder.url, set(trainer.state.model)
            source, given = self._start(trainer, initial)
            return source, given

        work = Precomputing(trainer, self.gang, self.caller, self.attempt.location, steps)
        first = work.around(place, initial, restored.stored.manifest if restored else None)
        return source, first

    def _load(self, trainer: Trainer, restored: Restored, takes_over: bool) -> None:
        folder, manifest = restored.stored.folder, restored.stored.manifest
        plan, saved = trainer.plan, restored.state["model"]
        check_stays_saved(plan.task, plan.model.layout, saved)
        with reading(self.attempt.location or folder):
            model = metadata.whole_model(plan, manifest, saved, trainer.placement.shapes.model)
            self.on_weights(model)
            state = {**restored.state, "model": model}
            if takes_over:
                for note in trainer.take_over(state):
                    self._warn(note)
            else:
                trainer.load(state, folder.url, manifest.job.get("precision"))

    def _start(self, trainer: Trainer, initial: InitialModel) -> tuple[str, set[str]]:
        """Makes the first state. Returns the checkpoint that `init_from` has led to, if any, and
        the leaves that did not come from `init`."""
        plan, layout = trainer.plan, trainer.plan.model.layout
        source = metadata.resolve_init_from(plan.spec, self.gang)
        with reading(Folder.at(source)) if source else contextlib.nullcontext():
            given = metadata.first_weights(plan.task, source, layout, initial.leaves, self._warn)
            if self.gang.is_leader and (note := left_out_warning(layout, given, plan.model.frozen)):
                self._warn(note)
            self.on_weights(given)
            trainer.start(self.gang, given)
        return source or "", set(given)


def _check_new_code(plan: Plan, initial: InitialModel) -> list[str]:
    """Raises for what cannot be trained, and returns warnings."""
    eval_checks.check_evaluation(plan, initial.leaves)
    has_values = initial.has_values and not plan.parallel.is_sharded
    return list(lint.find_warnings(plan, initial.leaves, has_values=has_values))


def _warnings(
    plan: Plan, initial: InitialModel, stored: StoredCheckpoint | None, *, is_new: bool
) -> Iterator[str]:
    """`is_new` is for code and settings that no attempt has checked yet: a job's, or a fork's."""
    if is_new:
        if stored:
            lint.check_forked_optimizer(plan, stored.manifest.job["optimizer"])
        yield from _check_new_code(plan, initial)
    if stored is None:
        return
    optimizer = plan.spec.optimizer
    end = optimizer.schedule_steps or 0
    decays_to_zero = optimizer.schedule != "constant" and not optimizer.final_fraction
    if plan.task.optimizer is None and decays_to_zero and end <= stored.id.step < plan.spec.steps:
        yield f"The learning rate has been 0 since step {end}, so further steps change nothing."
