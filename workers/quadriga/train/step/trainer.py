"""A plan on its devices: the state, and the compiled steps that advance and evaluate it."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from quadriga.train.core.arrays import PlacedState, SavedState, Weights
from quadriga.train.core.errors import explained
from quadriga.train.core.gang import Gang
from quadriga.train.data.loader import DataLoader, ModelAt
from quadriga.train.data.sources import HostBatch
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.footprint import require_fits_in_memory
from quadriga.train.parallel.mesh import DeviceMesh, on_one_device
from quadriga.train.parallel.placement import Placement
from quadriga.train.planning.init import InitialModel
from quadriga.train.planning.plan import Plan, model_for_data
from quadriga.train.planning.state import TrainState, unpadded
from quadriga.train.step.evaluation import Evaluator, Metrics
from quadriga.train.step.multi_step import several_steps
from quadriga.train.step.sharded_step import sharded_step
from quadriga.train.step.step_metrics import PackedMetrics
from quadriga.train.step.train_step import Work, train_step


class Trainer:
    """Call `start` or `load` once, before anything that needs the state."""

    state: TrainState

    def __init__(
        self, plan: Plan, initial: InitialModel, devices: Sequence[Any], most_steps: int = 1
    ) -> None:
        """`most_steps` is how many steps one dispatch can take."""
        self.plan, self.most_steps = plan, most_steps
        self.mesh = mesh = DeviceMesh(plan, devices)
        self.placement = Placement(plan, mesh, initial.leaves)
        self._initial: InitialModel | None = initial
        if plan.spec.parallelism.is_sharded:
            step = functools.partial(sharded_step, plan, mesh, self.placement.partitions)
            results = self.placement.shardings, mesh.replicated
            self.compiled_step = mesh.jit(step, donate=True, out_shardings=results)
        else:
            body = several_steps if most_steps > 1 else train_step
            self.compiled_step = mesh.compile(functools.partial(body, plan), donate=True)
        self._must_check_room = devices[0].platform == "cpu"
        reader = plan.eval_loader
        self._evaluator = Evaluator(plan, reader, mesh) if reader else None

    def start(self, gang: Gang, weights: Weights | None = None, origin: str = "") -> None:
        """From `weights` if there are any, and else from `init`."""
        initial, self._initial = self._initial, None
        assert initial
        if weights is None:
            self.state = self.placement.initialise(initial, gang)
        else:
            self.state = self.placement.start_from(weights, origin)

    def load(self, saved: SavedState, origin: str, precision: str | None = None) -> None:
        """`precision` is that of the job that saved it, and decided the master weights' type."""
        self._initial = None
        casts_floats = precision not in (None, self.plan.spec.precision)
        self.state = self.placement.restore(saved, origin, casts_floats=casts_floats)

    def arrays(self) -> PlacedState:
        return self.placement.arrays(self.state)

    def model(self) -> Leaves:
        """For use outside the trainer. A sharded model stays on its devices."""
        if self.plan.spec.parallelism.is_sharded:
            return unpadded(self.state.model, self.plan.partitions)
        return on_one_device(self.state.model)

    def whole_model(self) -> Leaves:
        """On one device, until the next step. In a gang, every host must ask."""
        return on_one_device(self.placement.gather(self.state.model))

    def compile_ahead(self) -> Any:
        return self.lower_ahead().compile()

    def lower_ahead(self) -> Any:
        """The step's program, from shapes alone."""
        microbatching = self.plan.microbatching

        def abstract(rows: np.ndarray) -> Any:
            shape = (microbatching.devices, microbatching.per_device, *rows.shape)
            return jax.ShapeDtypeStruct(shape, rows.dtype, sharding=self.mesh.batch_sharding)

        work = Work(jax.tree.map(abstract, self.plan.sample))
        with explained():
            return self.compiled_step.lower(self.placement.abstract_state(), work)

    def batches(self, steps: range) -> Generator[Future[HostBatch]]:
        """This host's rows of each step. Rows that depend on the model are read on demand."""
        return self.batches_for(range(step, step + 1) for step in steps)

    def batches_for(self, dispatches: Iterable[range]) -> Generator[Future[HostBatch]]:
        reader = self.plan.train_loader
        if self.most_steps > 1:
            read = functools.partial(reader.whole_steps, rows=self.most_steps)
            return reader.ahead(read, dispatches, 1)
        rows_of = functools.partial(reader.step_rows, self.mesh.data_ranks, self.plan.sample)

        def with_model(step: int) -> HostBatch:
            return rows_of(step, self._model_at(reader, self.state.model))

        steps = (dispatch.start for dispatch in dispatches)
        most_at_once = self.plan.task.read_threads
        return reader.ahead(with_model if reader.needs_model else rows_of, steps, most_at_once)

    def step(
        self, batch: HostBatch, requests: Sequence[bool] | None = None, count: int = 1
    ) -> PackedMetrics:
        """Starts the next `count` steps and returns without waiting for them."""
        microbatching = len(self.mesh.data_ranks)
        flags = None if requests is None else np.array([requests] * microbatching, np.float32)
        counts = np.full(microbatching, count, np.int32) if self.most_steps > 1 else None
        work = self.mesh.shard(Work(batch, flags, counts))
        with explained():
            if self._must_check_room:
                self._must_check_room = False
                compiled = self.compiled_step.lower(self.state, work).compile()
                require_fits_in_memory(compiled, self.mesh.devices)
            results: tuple[TrainState, PackedMetrics] = self.compiled_step(self.state, work)
        self.state, readings = results
        readings.values.copy_to_host_async()
        return readings

    def evaluate(
        self, step: int, wants_stop: Callable[[], bool]
    ) -> Iterator[tuple[list[Metrics], bool]]:
        if self._evaluator and self.plan.eval_loader:
            leaves = self.state.eval_model
            model_at = self._model_at(self.plan.eval_loader, leaves)
            with explained():
                yield from self._evaluator.run(leaves, step, model_at, wants_stop)

    def _model_at(self, reader: DataLoader, leaves: Leaves) -> ModelAt:
        if reader.needs_model:
            # A copy: the next step reuses these buffers, and a data function may keep its model.
            whole = on_one_device(self.placement.gather(leaves))
            leaves = jax.device_put(whole, may_alias=False)
        return model_for_data(self.plan.layout, leaves)
