"""Fills in `Precomputed` data before an attempt's first step.

Training examples are evaluated in the microbatches, and at the length, of the step that first
takes them. Those do not depend on the devices or on restarts, so neither do the values.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quadriga.train.checkpoints.continuity.first_model import FirstModel, describe, remade
from quadriga.train.checkpoints.format import Manifest
from quadriga.train.checkpoints.resuming import reading
from quadriga.train.checkpoints.tables import read_table, table_name, write_table
from quadriga.train.core.errors import TaskError, explained, last_line_of
from quadriga.train.core.gang import Gang
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.shuffle import Indices
from quadriga.train.data.sources.precomputed import PrecomputedSource, Table
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.init import InitialModel
from quadriga.train.reporting.observer import Observer
from quadriga.train.step.evaluation import Evaluator
from quadriga.train.step.trainer import Trainer
from quadriga.v1 import trainer_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.storage import Folder

SAVE_EVERY_SECONDS = 30.0
_SIGN_OF_LIFE_SECONDS = 0.5

_Part = tuple[Indices, np.ndarray]
"""Some examples, and their values."""


@dataclass
class Precomputing:
    """Every rank calls `around` at the same point, and ends up with the same values."""

    trainer: Trainer
    gang: Gang
    observer: Observer
    root: Folder | None
    steps: range
    """Those that this attempt is to take."""
    saves: bool = True
    _compile_seconds: float = field(default=0.0, init=False)

    def around(
        self,
        place_state: Callable[[], tuple[str, Collection[str]]],
        initial: InitialModel,
        saved: Manifest | None,
    ) -> FirstModel | None:
        """Calls `place_state`, and fills in the data before or after it. Returns the model used.

        `place_state` starts the trainer, or loads the checkpoint `saved`. It returns the checkpoint
        that the weights are from, if any, and the leaves that did not come from `init`.
        """
        trainer, plan = self.trainer, self.trainer.plan
        loaders = (plan.data.train, *plan.data.eval_sets.values())
        if all(loader.source.precomputed_field is None for loader in loaders):
            place_state()
            return None
        if saved and saved.first_model:
            # Before the state is loaded, so that the devices never hold both models.
            first = FirstModel(**saved.first_model)
            made_of = first, plan, initial, trainer.mesh, self.gang, self.root
            self._run(first, lambda: remade(*made_of))
            place_state()
            return first
        checkpoint, given = place_state()  # A fork of a job without such data starts here too.
        first = describe(trainer.state.model, given, checkpoint, plan.spec)
        self._run(first, lambda: trainer.state.model)
        return first

    def _run(self, first: FirstModel, make_model: Callable[[], Leaves]) -> None:
        """Calls `make_model` only if the job's folder lacks some value."""
        data = self.trainer.plan.data

        @functools.cache
        def model(name: str) -> Leaves:
            try:
                return make_model()
            except InputError as error:
                raise InputError(
                    f"The job now takes examples whose {name!r} has yet to be computed, with the "
                    f"weights that it started from. {error} Put those back, or start a new job."
                ) from error

        if isinstance(source := data.train.source, PrecomputedSource):
            table, file = self._open(data.train, source, first)
            parts = self._of_training(
                source.precomputed_field, table, functools.partial(model, source.precomputed_field)
            )
            self._fill(source, table, file, parts)
        for name, loader in data.eval_sets.items():
            if isinstance(source := loader.source, PrecomputedSource):
                table, file = self._open(loader, source, first)
                is_whole = table.is_known.all()
                parts = (
                    iter(())
                    if is_whole
                    else self._of_set(name, source.precomputed_field, table, model)
                )
                self._fill(source, table, file, parts)

    def _open(
        self, loader: DataLoader, source: PrecomputedSource, first: FirstModel
    ) -> tuple[Table, str]:
        like, size = self.trainer.plan.data.sample.get(source.precomputed_field), source.size or 0
        like = loader.microbatch(1, 0, None)[source.precomputed_field] if like is None else like
        table = Table(np.zeros((size, *like.shape[1:]), like.dtype), np.zeros(size, bool))
        made_of = source.label, source.precomputed_field, source.fingerprint, table.values.shape
        file = table_name(*first.identity, *made_of, str(like.dtype))
        if self.root and self.gang.is_leader:
            with reading(self.root):
                table = read_table(self.root, file, table)
        return Table(*(np.array(x) for x in self.gang.broadcast_from_leader(table))), file

    def _fill(
        self, source: PrecomputedSource, table: Table, file: str, parts: Iterable[_Part]
    ) -> None:
        """Saves as it goes, since a long pass may be preempted, and shows that it is no hang."""
        before, self._compile_seconds = int(table.is_known.sum()), 0.0
        began = saved_at = told_at = time.monotonic()

        def save() -> None:
            count, seconds = int(table.is_known.sum()) - before, time.monotonic() - began
            if not (count and self.gang.is_leader):
                return
            if self.root and self.saves:
                with contextlib.suppress(OSError):  # The next attempt would compute them again.
                    write_table(self.root, file, table)
            compiling = self._compile_seconds
            after = f", after {compiling:.1f} s of compiling" if compiling else ""
            self.observer.on_note(
                f"Computed {source.precomputed_field} for {count:,} examples of {source.label} "
                f"in {seconds - compiling:.1f} s{after}."
            )

        with explained():
            for indices, values in parts:
                table.add(indices, values)
                if (now := time.monotonic()) - told_at >= _SIGN_OF_LIFE_SECONDS:
                    self.observer.on_phase(trainer_pb2.PHASE_PREPARING)
                    told_at = now
                if now - saved_at >= SAVE_EVERY_SECONDS:
                    save()
                    saved_at = time.monotonic()
        save()
        source.table = table

    def _of_training(self, name: str, table: Table, model: Callable[[], Leaves]) -> Iterator[_Part]:
        """Yields each step that takes an example for the first time."""
        trainer, plan = self.trainer, self.trainer.plan
        loader, mesh, sizes = plan.data.train, trainer.mesh, plan.parallel.microbatching
        collectives, lengths = plan.model.has_collectives, set()
        evaluator = Evaluator(
            plan.model.objective, loader, mesh, collectives, "train_data", programs=trainer.programs
        )
        missing = np.count_nonzero(~table.is_known)
        for step in self.steps:
            if not missing:
                return
            indices = np.concatenate([loader.indices(step, i) for i in range(sizes.microbatches)])
            if not (new := np.unique(indices[~table.is_known[indices]]).size):
                continue
            missing -= new
            rows = loader.step_rows(mesh.data_ranks, plan.data.sample, step)
            if self.gang.size > 1 and loader.padding:
                rows = trainer.at_common_length(rows, self.gang)
            rounds = []
            for index in range(min(sizes.per_device, sizes.microbatches)):
                leaves, own = model(), {n: x[:, index : index + 1] for n, x in rows.items()}
                began = time.monotonic()
                collected = evaluator.collect(leaves, own)
                if (length := trainer.length_of(rows)) not in lengths:
                    lengths.add(length)
                    self._compile_seconds += time.monotonic() - began
                rounds.append(self._checked(collected, name, table, leading_axes=2))
            by_device = np.stack(rounds, axis=1)
            yield indices, by_device.reshape(-1, *table.values.shape[1:])[: len(indices)]

    def _of_set(
        self, set_name: str, name: str, table: Table, model: Callable[[str], Leaves]
    ) -> Iterator[_Part]:
        start, evaluator = 0, self.trainer.evaluators[set_name]
        for call in evaluator.run(model(name), step=0, on_every_host=True):
            values = self._checked(call.collected, name, table, leading_axes=1)
            yield np.arange(start, start := start + len(values)), values

    def _checked(
        self, collected: Mapping[str, Any], name: str, table: Table, leading_axes: int
    ) -> np.ndarray:
        values, shape = collected.get(name), table.values.shape[1:]
        if values is None or not hasattr(values, "shape") or values.shape[leading_axes:] != shape:
            raise TaskError(
                f"{last_line_of(self.trainer.plan.task.loss)}: the field {name!r} is Precomputed, "
                f"so aux needs a Collect of that name, with the shape {shape} for each example."
            )
        return np.asarray(values)
