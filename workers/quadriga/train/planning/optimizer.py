"""The job's optimizer, or the task's own, as one Optax transformation over named leaves."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.contrib import MuonDimensionNumbers

from quadriga.train.analysis.weight_roles import WeightRole, role_of
from quadriga.train.analysis.weight_uses import MatrixAxes, find_uses
from quadriga.train.core.errors import TaskError
from quadriga.train.core.task import Task
from quadriga.train.core.tree_paths import short_name
from quadriga.train.models.layout import Leaves, ModelLayout
from quadriga.train.planning.hyperparameters import Hyperparameters, hyperparameters_of
from quadriga.train.planning.model_plan import ModelPlan
from quadriga.train.planning.optimizer_groups import group_parameters, side_by_side
from quadriga.train.planning.sharding_rules import Partition
from quadriga.wire.errors import InputError, listed
from quadriga.wire.jobs.spec import JobSpec, OptimizerSpec


@dataclass(frozen=True)
class UpdateRule:
    """How a job's gradients become updates."""

    task: Task
    spec: JobSpec
    """The job's `compiled_settings`. A step is given the numbers as `Hyperparameters`."""
    model: ModelPlan
    model_partitions: dict[str, Partition]

    @functools.cached_property
    def roles(self) -> dict[str, WeightRole]:
        """The role of each parameter that is not frozen."""
        trace = self.model.trace
        uses = find_uses(trace.program, trace.differentiated, len(self.model_partitions))
        return {name: role_of(name, self.model_partitions[name].shape, uses[name]) for name in uses}

    @property
    def is_muon(self) -> bool:
        return self.task.optimizer is None and self.spec.optimizer.name == "muon"

    def muon_matrix(self, name: str) -> MatrixAxes | None:
        """The parameter's matrix axes if Muon trains it, and else None."""
        return self.roles[name].hidden_matrix if self.is_muon else None

    def decays(self, name: str) -> bool | None:
        """Whether weight decay applies, or None if the task's own optimizer decides."""
        if self.task.optimizer is not None:
            return None
        if not self.spec.optimizer.weight_decay:
            return False
        return self.muon_matrix(name) is not None if self.is_muon else self.roles[name].can_decay

    def guess_warning(self, trained: Iterable[str]) -> str | None:
        """Names the parameters whose treatment rests on their shape and name alone."""
        matters = self.is_muon or (self.task.optimizer is None and self.spec.optimizer.weight_decay)
        names = [short_name(name) for name in trained if matters and self.roles[name].is_guess]
        if not names:
            return None
        return (
            f"The loss does not show whether {listed(names, 5)} are matrices, so their "
            "shapes and names decide about weight decay and Muon. `quadriga check` shows the "
            "result; to change it, give the task its own optimizer."
        )

    @functools.cached_property
    def partitions(self) -> dict[str, Partition]:
        """How updates are sharded. Muon needs whole matrices, so it shards a stack by layer."""

        def by_layers(name: str, partition: Partition) -> Partition:
            is_sharded = partition.fsdp_axis is not None and name in self.model.trace.differentiated
            matrix = self.muon_matrix(name) if is_sharded else None
            stack = matrix.stack_axes(partition.shape) if matrix else ()
            return Partition(partition.shape, stack[0]) if stack else partition

        return {name: by_layers(name, own) for name, own in self.model_partitions.items()}

    @functools.cached_property
    def groups(self) -> dict[str, list[str]]:
        """The parameters under each glob, if the task has several optimizers."""
        if not isinstance(self.task.optimizer, Mapping):
            return {}
        try:
            return group_parameters(self.task.optimizer, self.model.layout, self.model.trained)
        except InputError as error:
            raise TaskError(f"{self.task.defined_at}: {error}") from None

    def optimizer(
        self, params: Leaves, factor: Any, hyper: Hyperparameters | None = None
    ) -> optax.GradientTransformation:
        """Only an update by the job's own optimizer needs `hyper`."""
        own, layout = self.task.optimizer, self.model.layout
        if isinstance(own, Mapping):
            return side_by_side(self.groups, {g: task_optimizer(own[g], layout) for g in own})
        if own is not None:
            return task_optimizer(own, layout)
        roles = {name: self.roles[name] for name in params}
        hyper = hyper or hyperparameters_of(self.spec)
        return job_optimizer(self.spec.optimizer, roles, factor, hyper)


def job_optimizer(
    spec: OptimizerSpec, roles: Mapping[str, WeightRole], factor: Any, hyper: Hyperparameters
) -> optax.GradientTransformation:
    """Builds the optimizer for one step's `rate_factor`. Its state depends only on `spec`."""
    rate = hyper.learning_rate * factor
    weight_decay = hyper.weight_decay if spec.weight_decay else 0.0  # Optax skips a plain 0.
    decayed = {name: role.can_decay for name, role in roles.items()}
    if spec.name == "sgd":
        return optax.chain(
            optax.trace(hyper.momentum) if spec.momentum else optax.identity(),
            optax.add_decayed_weights(weight_decay, decayed),
            optax.scale_by_learning_rate(rate),
        )
    if spec.name == "adamw":
        return optax.adamw(rate, hyper.b1, hyper.b2, weight_decay=weight_decay, mask=decayed)
    return optax.contrib.muon(
        rate,
        beta=hyper.momentum,
        weight_decay=weight_decay,
        adam_learning_rate=hyper.adam_learning_rate * factor,
        adam_b1=hyper.b1,
        adam_b2=hyper.b2,
        muon_weight_dimension_numbers={
            name: role.hidden_matrix and MuonDimensionNumbers(*role.hidden_matrix)
            for name, role in roles.items()
        },
    )


def task_optimizer(
    transformation: optax.GradientTransformation, layout: ModelLayout
) -> optax.GradientTransformation:
    """Shows the user's transformation the tree that its masks and labels were written for."""
    as_tree, inner = layout.as_optimizer_tree, optax.with_extra_args_support(transformation)

    def update(grads: Leaves, state: Any, params: Leaves, **extra: Any) -> tuple[Leaves, Any]:
        updates, state = inner.update(
            as_tree(grads), layout.as_optimizer_state(state), as_tree(params), **extra
        )
        return layout.from_optimizer_tree(updates), layout.from_optimizer_state(state)

    def init(params: Leaves) -> Any:
        return layout.from_optimizer_state(inner.init(as_tree(params)))

    return optax.GradientTransformationExtraArgs(init, update)


def rate_factor(schedule: str, hyper: Hyperparameters, step: jax.Array) -> jax.Array:
    """The share of the peak rate at `step`, from 1. A skipped step does not shift the schedule."""
    warmup = jnp.minimum(step / hyper.warmup_steps, 1.0)
    if schedule == "constant":
        return warmup
    progress = jnp.clip((step - 1 - hyper.decay_start) / hyper.decay_steps, 0.0, 1.0)
    left = (1 + jnp.cos(jnp.pi * progress)) / 2 if schedule == "cosine" else 1 - progress
    factor: jax.Array = warmup * (hyper.final_fraction + (1 - hyper.final_fraction) * left)
    return factor
