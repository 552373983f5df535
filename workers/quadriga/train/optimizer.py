"""The job's optimizer, or the task's own, as one Optax transformation over named leaves."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from quadriga.train.model import Leaves, ModelLayout
from quadriga.train.splits import Split
from quadriga.train.task import Task
from quadriga.train.tracing import Trace
from quadriga.wire.spec import JobSpec, OptimizerSpec

MUON_MOMENTUM = 0.95
ADAM_SHARE_OF_MUON_RATE = 0.4

_SCALE_OR_BIAS = re.compile(
    r"(^|[/_])(bias(es)?|scales?|gain|gamma|beta|offset|(?<!lora_)b)_?\d*$"
    r"|(norm|(^|[/_])ln)(_?\d+|_f)?(/weight)?$",
    re.IGNORECASE,
)
_INPUT_OR_OUTPUT = re.compile(r"embed|(^|/)(wte|wpe|(lm_)?head)(/|$)", re.IGNORECASE)


@dataclass(frozen=True)
class UpdateRule:
    """How a job's gradients become updates."""

    task: Task
    spec: JobSpec
    layout: ModelLayout
    trace: Trace
    model_splits: dict[str, Split]

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        """Muon needs whole matrices, so it takes a stack of them by layers, and gathers none."""

        def by_layers(name: str, split: Split) -> bool:
            is_muon = self.task.optimizer is None and self.spec.optimizer.name == "muon"
            like = jax.ShapeDtypeStruct(split.shape, "float32")
            return is_muon and split.fsdp_axis is not None and is_muon_stack(name, like)

        return {
            name: Split(split.shape, 0) if by_layers(name, split) else split
            for name, split in self.model_splits.items()
        }

    def optimizer(self, params: Leaves, rate_factor: Any) -> optax.GradientTransformation:
        if self.task.optimizer is not None:
            return task_optimizer(self.task.optimizer, self.layout)
        return job_optimizer(self.spec.optimizer, params, rate_factor)


def is_matrix(name: str, leaf: Any) -> bool:
    """Whether weight decay applies. Names count, as stacking layers gives a bias two axes."""
    return leaf.ndim >= 2 and not _SCALE_OR_BIAS.search(name)


def job_optimizer(
    spec: OptimizerSpec, params: Mapping[str, Any], rate_factor: Any
) -> optax.GradientTransformation:
    """The optimizer at one step's rate. Its state does not depend on that rate."""
    rate = spec.learning_rate * rate_factor
    decayed = {name: is_matrix(name, leaf) for name, leaf in params.items()}
    if spec.name == "sgd":
        return optax.chain(
            optax.trace(spec.momentum) if spec.momentum else optax.identity(),
            optax.add_decayed_weights(spec.weight_decay, decayed),
            optax.scale_by_learning_rate(rate),
        )
    if spec.name == "adamw":
        return optax.adamw(rate, spec.b1, spec.b2, weight_decay=spec.weight_decay, mask=decayed)
    adam_rate = spec.adam_learning_rate
    if adam_rate is None:
        adam_rate = ADAM_SHARE_OF_MUON_RATE * spec.learning_rate
    return optax.contrib.muon(
        rate,
        beta=MUON_MOMENTUM if spec.momentum is None else spec.momentum,
        weight_decay=spec.weight_decay,
        adam_learning_rate=adam_rate * rate_factor,
        adam_b1=spec.b1,
        adam_b2=spec.b2,
        muon_weight_dimension_numbers={n: _muon_axes(n, leaf) for n, leaf in params.items()},
    )


def task_optimizer(
    transformation: optax.GradientTransformation, layout: ModelLayout
) -> optax.GradientTransformation:
    """Shows the user's transformation the tree that its masks and labels were written for."""
    as_tree, inner = layout.as_optimizer_tree, optax.with_extra_args_support(transformation)

    def update(grads: Leaves, state: Any, params: Leaves, **extra: Any) -> tuple[Leaves, Any]:
        updates, state = inner.update(as_tree(grads), state, as_tree(params), **extra)
        return layout.from_optimizer_tree(updates), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(as_tree(params)), update)


def is_muon_stack(name: str, leaf: Any) -> bool:
    return leaf.ndim == 3 and _muon_axes(name, leaf) is not None


def _muon_axes(name: str, leaf: jax.Array) -> MuonDimensionNumbers | None:
    """How Muon sees a hidden matrix; None leaves the leaf to Adam."""
    if not is_matrix(name, leaf) or _INPUT_OR_OUTPUT.search(name):
        return None
    if leaf.ndim == 3:  # A stack of matrices.
        return MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    return MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)
