"""A plan on its devices: the state, and the compiled steps that advance and evaluate it."""

import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from quadriga.train.core.arrays import PlacedState, SavedState, Weights
from quadriga.train.core.errors import explained
from quadriga.train.core.gang import Gang
from quadriga.train.data.fields import HostBatch
from quadriga.train.data.loader import DataLoader, ModelAt
from quadriga.train.models.layout import Leaves
from quadriga.train.parallel.collective_order import in_order
from quadriga.train.parallel.footprint import (
    footprint_of,
    require_fits_in_memory,
    return_freed_memory,
)
from quadriga.train.parallel.host_model import HostModel
from quadriga.train.parallel.local_copy import local_copy
from quadriga.train.parallel.mesh import DeviceMesh, on_one_device
from quadriga.train.parallel.placement import Placement
from quadriga.train.planning.hyperparameters import Packed, hyperparameters_of, pack, unpack
from quadriga.train.planning.init import InitialModel
from quadriga.train.planning.optimizer import UpdateRule
from quadriga.train.planning.plan import Plan, model_for_data
from quadriga.train.planning.sharding_rules import Partition, unpadded
from quadriga.train.planning.state import TrainState
from quadriga.train.step.evaluation import EvalCall, Evaluator
from quadriga.train.step.gradient import MicrobatchGradient
from quadriga.train.step.multi_step import is_tiny_step, several_steps
from quadriga.train.step.program_cache import ProgramCache
from quadriga.train.step.step_fingerprint import step_fingerprint
from quadriga.train.step.step_metrics import StepOutput
from quadriga.train.step.strategies import Deterministic, Replicated, Sharded, Strategy
from quadriga.train.step.train_step import train_step
from quadriga.train.step.update import is_storing_cheap

_LENGTH_AXIS = 3
"""A step's rows are [device, accumulation step, example, length, ...]."""


class StepInput(NamedTuple):
    """What the host gives a dispatch. Each array has a leading axis of data ranks."""

    batch: HostBatch
    """Arrays of shape [microbatch, example, ...] for each rank."""
    hyperparameters: Packed
    """A sharded step takes them replicated, without that axis."""
    requests: np.ndarray | None = None
    """In a gang, whether this host wants to stop, and whether it wants to save."""
    steps: np.ndarray | None = None
    """How many steps to take, if the batch has an axis of steps before its microbatches."""


class Trainer:
    """Call `start`, `load` or `take_over` once, before anything that needs the state."""

    state: TrainState
    best_weights: Weights | None = None
    """On the host, those of the best evaluation, where no checkpoint keeps them."""

    def __init__(
        self,
        plan: Plan,
        initial: InitialModel,
        devices: Sequence[Any],
        most_steps: int = 1,
        programs: ProgramCache | None = None,
    ) -> None:
        """`most_steps` is how many steps one dispatch can take."""
        self.plan, self.most_steps = plan, most_steps
        has_remat = plan.model.trace.has_remat
        is_tiny = is_tiny_step(plan, devices[0].platform, most_steps)
        self.mesh = mesh = DeviceMesh(plan.parallel, devices, has_remat=has_remat, is_tiny=is_tiny)
        # Across hosts, pmap joins their arrays around its program, which a loaded one would not.
        self.programs = programs if mesh.jax_mesh.size == len(devices) else None
        self.placement = Placement(plan.update_rule, mesh, initial.leaves)
        self._initial: InitialModel | None = initial
        constant = set(plan.model.frozen) - plan.model.trace.result.changed.keys()
        self._host_model = HostModel(mesh, set() if plan.task.after_update else constant)
        stores_updates = is_storing_cheap(plan, devices[0].platform, most_steps)
        step = functools.partial(_dispatch, self._strategy(), plan.update_rule, stores_updates)
        if plan.parallel.is_sharded:
            results = self.placement.shardings, mesh.replicated, mesh.replicated
            self.compiled_step = mesh.jit(step, donate=True, out_shardings=results)
        else:
            body = in_order(step) if plan.model.has_collectives else step
            self.compiled_step = mesh.data_parallel(body, donate=True)
        self.compiled_lengths: set[int | None] = set()
        """The lengths at which it has taken a step. A task without `lengths` has only None."""
        self._loaded: dict[int | None, Any] = {}
        """By length, the steps that an earlier attempt compiled."""
        self._compiling: Future[None] | None = None
        objective, collects = plan.model.objective, plan.task.on_eval_takes("outputs")
        self.evaluators = {
            name: Evaluator(
                objective,
                data,
                mesh,
                plan.model.has_collectives,
                name,
                collects=collects,
                programs=self.programs,
            )
            for name, data in plan.data.eval_sets.items()
        }

    def start(self, gang: Gang, weights: Weights | None = None) -> None:
        """Makes the first state from fitted `weights`, and from `init` for any other leaves."""
        initial, self._initial = self._initial, None
        assert initial
        if weights and gang.size == 1 and self._can_compile_ahead():
            self.placement.expect(weights)
            self._compile_ahead()
        self.state = self.placement.initialise(initial, gang, weights or {})

    def load(self, saved: SavedState, origin: str, precision: str | None = None) -> None:
        """`precision` is that of the job that saved it, and decided the master weights' type."""
        self._initial = None
        casts_floats = (precision == "bfloat16") != (self.plan.spec.precision == "bfloat16")
        saved = self.placement.upgraded(saved, self.plan.spec.optimizer)
        self.state = self.placement.restore(saved, origin, casts_floats=casts_floats)

    def take_over(self, saved: SavedState) -> list[str]:
        """Loads the state of a fork's parent. Returns a note on each part that it does not keep."""
        self._initial = None
        saved = self.placement.upgraded(saved, self.plan.spec.optimizer)
        self.state, notes = self.placement.take_over(saved)
        return notes

    @functools.cached_property
    def hyperparameters(self) -> Packed:
        """On the devices, where they stay for every step."""
        packed, mesh = pack(hyperparameters_of(self.plan.spec)), self.mesh
        if self.plan.parallel.is_sharded:
            return Packed(*(mesh.place(x, Partition(x.shape), x.dtype) for x in packed))
        return mesh.shard(Packed(*(np.tile(x, (len(mesh.data_ranks), 1)) for x in packed)))

    def arrays(self) -> PlacedState:
        return self.placement.arrays(self.state)

    def model(self, weights: Weights | None = None) -> Leaves:
        """The model's leaves, for use outside the trainer. Sharded ones stay on their devices.

        `weights` stand in for the newest.
        """
        leaves, partitions = self.state.model, self.plan.parallel.partitions
        if weights is not None:
            leaves = {
                n: self.mesh.place(weights[n], partitions[n], x.dtype) for n, x in leaves.items()
            }
        return (
            unpadded(leaves, partitions) if self.plan.parallel.is_sharded else on_one_device(leaves)
        )

    def copy_of_eval_model(self, *, keep: bool = True) -> Leaves:
        """The weights that are evaluated, whole and in `init`'s types. Every host must call it.

        A built-in task's frozen weights keep the type that they are stored in.
        """
        plan, leaves = self.plan, self.state.eval_model
        kept = {name: leaves[name].dtype for name in plan.model.frozen if plan.task.weights_dtype}
        return local_copy(leaves, self.mesh, plan.model.layout.dtypes | kept, keep=keep)

    def lower_ahead(self) -> Any:
        """Lowers the step from shapes alone, before there is a state."""
        with explained():
            return self.compiled_step.lower(*self.abstract_arguments())

    def batches(self, steps: range) -> Generator[Future[HostBatch]]:
        """This host's rows of each step. Rows that depend on the model are read on demand."""
        return self.batches_for(range(step, step + 1) for step in steps)

    def batches_for(self, dispatches: Iterable[range]) -> Generator[Future[HostBatch]]:
        loader = self.plan.data.train
        if self.most_steps > 1:
            like = self.plan.data.sample
            read = functools.partial(loader.whole_steps, rows=self.most_steps, like=like)
            return loader.ahead(read, dispatches, 1)
        rows_of = functools.partial(loader.step_rows, self.mesh.data_ranks, self.plan.data.sample)

        def with_model(step: int) -> HostBatch:
            return rows_of(step, self._model_at(self.state.model, loader))

        steps = (dispatch.start for dispatch in dispatches)
        most_at_once = self.plan.task.read_threads
        return loader.ahead(with_model if loader.needs_model else rows_of, steps, most_at_once)

    def length_of(self, batch: HostBatch) -> int | None:
        """The length of the ragged fields in a step's rows."""
        padding = self.plan.data.train.padding
        return padding.length_of(batch, _LENGTH_AXIS) if padding else None

    def at_common_length(self, batch: HostBatch, gang: Gang) -> HostBatch:
        """Pads this host's rows to the length that fits every host's. It is a collective."""
        padding = self.plan.data.train.padding
        assert padding
        (longest,) = max(gang.gather(padding.length_of(batch, _LENGTH_AXIS)))
        return padding.resized(batch, longest, _LENGTH_AXIS)

    def step(self, batch: HostBatch, count: int = 1) -> StepOutput:
        """Starts the next `count` steps and returns without waiting for them."""
        return self.step_with_requests(batch, count, None)[0]

    def step_with_requests(
        self, batch: HostBatch, count: int, requests: Sequence[bool] | None
    ) -> tuple[StepOutput, jax.Array | None]:
        """Also returns which of the `requests` any host of the gang has made."""
        ranks = len(self.mesh.data_ranks)
        flags = None if requests is None else np.array([requests] * ranks, np.int32)
        counts = np.full(ranks, count, np.int32) if self.most_steps > 1 else None
        rows, flags, counts = self.mesh.shard((batch, flags, counts))
        inputs = StepInput(rows, self.hyperparameters, flags, counts)
        with explained():
            if (length := self.length_of(batch)) not in self.compiled_lengths:
                self.compiled_lengths.add(length)
                self._prepare_step(length, inputs)
            step = self._loaded.get(length) or self.compiled_step
            self.state, output, agreed = step(self.state, inputs)
        jax.copy_to_host_async((output, agreed))
        return output, agreed

    def evaluate(self, name: str, step: int, wants_stop: Callable[[], bool]) -> Iterator[EvalCall]:
        """Goes through the evaluation set of this name."""
        evaluator, leaves = self.evaluators[name], self.state.eval_model
        loader = evaluator.loader
        model_at = self._model_at(leaves, loader) if loader.needs_model else None
        with explained():
            yield from evaluator.run(
                leaves, step, model_at, wants_stop, self.plan.task.read_threads
            )

    @property
    def _is_on_cpu(self) -> bool:
        return bool(self.mesh.devices[0].platform == "cpu")

    def _can_compile_ahead(self) -> bool:
        """Whether another thread may compile the step while the weights are read.

        Only a process that runs nothing else has `programs`. Under `fit`, the thread would
        lack the caller's JAX settings, and on a GPU the transfers would disturb autotuning.
        """
        has_known_inputs = self.most_steps == 1 and not self.plan.data.train.padding
        return bool(self.programs) and self._is_on_cpu and has_known_inputs

    def _compile_ahead(self) -> None:
        """Returns once the step is lowered, since that needs the GIL and compiling does not."""
        pool, is_lowered = ThreadPoolExecutor(1, thread_name_prefix="compile"), threading.Event()
        arguments = self.abstract_arguments()
        self._compiling = pool.submit(self._compile_step, None, arguments, is_lowered.set)
        self._compiling.add_done_callback(lambda _: is_lowered.set())
        pool.shutdown(wait=False)
        is_lowered.wait()

    def abstract_arguments(self) -> tuple[TrainState, StepInput]:
        """Those of `compiled_step`, on one host."""
        sizes, steps = self.plan.parallel.microbatching, [self.most_steps] * (self.most_steps > 1)

        def by_rank(dtype: Any, *shape: int) -> Any:
            sharding = self.mesh.batch_sharding
            return jax.ShapeDtypeStruct((sizes.devices, *shape), dtype, sharding=sharding)

        batch = {
            name: by_rank(rows.dtype, *steps, sizes.per_device, *rows.shape)
            for name, rows in self.plan.data.sample.items()
        }
        packed = pack(hyperparameters_of(self.plan.spec))
        whole = functools.partial(jax.ShapeDtypeStruct, sharding=self.mesh.replicated)
        if self.plan.parallel.is_sharded:
            hyper = Packed(*(whole(x.shape, x.dtype) for x in packed))
        else:
            hyper = Packed(*(by_rank(x.dtype, *x.shape) for x in packed))
        inputs = StepInput(batch, hyper, steps=by_rank(np.int32) if steps else None)
        return self.placement.abstract_state(), inputs

    def _prepare_step(self, length: int | None, inputs: StepInput) -> None:
        if self._compiling:
            self._compiling.result()
        else:
            self._compile_step(length, (self.state, inputs))
        if self._is_on_cpu:
            return_freed_memory()

    def _compile_step(
        self,
        length: int | None,
        arguments: tuple[TrainState, StepInput],
        on_lowered: Callable[[], None] = lambda: None,
    ) -> None:
        def lower() -> Any:
            lowered = self.compiled_step.lower(*arguments)
            on_lowered()
            return lowered

        needed = None
        if self.programs:
            made_of = step_fingerprint(self.plan, self.mesh, self.placement.shapes, length)
            self._loaded[length], needed = self.programs.step(length, lower, arguments, made_of)
        if self._is_on_cpu:
            needed = needed or footprint_of(lower().compile()).total
            require_fits_in_memory(needed, self.mesh.devices)

    def _strategy(self) -> Strategy:
        plan, gradient = self.plan, gradient_function(self.plan)
        if plan.parallel.is_sharded:
            partitions = self.placement.partitions, plan.update_rule.partitions
            return Sharded(plan.parallel, gradient, self.mesh, *partitions)
        return (Deterministic if plan.spec.deterministic else Replicated)(plan.parallel, gradient)

    def _model_at(self, leaves: Leaves, loader: DataLoader) -> ModelAt:
        """Every host must call it."""
        layout = self.plan.model.layout
        if loader.source.is_rollout:  # With no leaf frozen, the layout widens none.
            return model_for_data(layout.with_frozen(()), self._host_model.lent(leaves))
        # A data function may keep its model, and the next step reuses the buffers.
        return model_for_data(layout, self._host_model.copied(leaves, layout.dtypes))


def gradient_function(plan: Plan) -> MicrobatchGradient:
    """Its seed is 0, until a step puts in the one that it is given."""
    size = plan.parallel.microbatching.microbatch_size
    return MicrobatchGradient(plan.model, 0, size, plan.measures_noise, plan.spec.deterministic)


def _dispatch(
    strategy: Strategy, rule: UpdateRule, stores_updates: bool, state: TrainState, inputs: Any
) -> tuple[TrainState, StepOutput, jax.Array | None]:
    """The compiled program. A gang's requests are merged in it, so they need no further call."""
    hyper = unpack(inputs.hyperparameters)
    step = functools.partial(train_step, strategy, rule, hyper, stores_updates=stores_updates)
    if inputs.steps is None:
        state, output = step(state, inputs.batch)
    else:
        state, output = several_steps(step, state, inputs.batch, inputs.steps)
    agreed = None if inputs.requests is None else strategy.on_any_device(inputs.requests)
    return state, output, agreed
