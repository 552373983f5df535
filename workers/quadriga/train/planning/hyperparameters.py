"""Parts a job into what its step is compiled for, and the numbers that the step takes as input.

So jobs that differ only in those numbers, as a sweep's trials do, run the same compiled step.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.lax.lax import _convert_element_type

from quadriga.wire.jobs.spec import BadStepSpec, JobSpec, OptimizerSpec

MUON_MOMENTUM = 0.95
ADAM_SHARE_OF_MUON_RATE = 0.4
WSD_DECAY_FRACTION = 0.2

_ON = 0.5
"""Stands for any value of a setting whose 0 or None leaves a part out of the step."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DecayRate:
    """Acts in Optax as a Python float does. In float32, 1 - 0.999 would lose two more digits."""

    rate: Any
    complement: Any

    @staticmethod
    def of(rate: float) -> "DecayRate":
        return DecayRate(float(rate), 1.0 - rate)

    def __mul__(self, other: Any) -> Any:
        return self.rate * other

    def __pow__(self, count: Any) -> Any:
        return self.rate**count

    def __rsub__(self, other: int) -> Any:
        return self.complement if other == 1 else other - self.rate


class Hyperparameters(NamedTuple):
    """Python numbers on the host, and scalar arrays in a step."""

    seed: Any
    warmup_steps: Any
    decay_start: Any
    decay_steps: Any
    final_fraction: Any
    learning_rate: Any
    adam_learning_rate: Any
    weight_decay: Any
    clip_norm: Any
    b1: DecayRate
    b2: DecayRate
    momentum: DecayRate
    ema: DecayRate
    log_ema: Any


class Packed(NamedTuple):
    """Hyperparameters as two vectors, since each argument adds to the time of a call."""

    integers: Any
    floats: Any


def compiled_settings(spec: JobSpec) -> JobSpec:
    """The job as its step sees it. No other setting can reach a program that jobs share."""
    given = spec.optimizer
    optimizer = OptimizerSpec(
        name=given.name,
        schedule=given.schedule,
        weight_decay=_ON if given.weight_decay else 0.0,
        clip_norm=_ON if given.clip_norm else None,
        momentum=_ON if given.name == "sgd" and given.momentum else None,
    )
    return JobSpec(
        task=spec.task,
        args=spec.args,
        env=spec.env,
        resources=spec.resources,
        batch_size=spec.batch_size,
        microbatch_size=spec.microbatch_size,
        optimizer=optimizer,
        freeze=spec.freeze,
        ema=None if spec.ema is None else _ON,
        parallelism=spec.parallelism,
        precision=spec.precision,
        deterministic=spec.deterministic,
        diagnostics_every=spec.diagnostics_every,
        bad_steps=BadStepSpec(skip_spikes=spec.bad_steps.skip_spikes),
    )


def hyperparameters_of(spec: JobSpec) -> Hyperparameters:
    optimizer = spec.optimizer
    start, end = optimizer.warmup_steps, optimizer.schedule_steps or 0
    if optimizer.schedule == "wsd":
        fraction = optimizer.decay_fraction or WSD_DECAY_FRACTION
        start = max(start, end - max(round(fraction * end), 1))
    adam_rate = optimizer.adam_learning_rate
    if adam_rate is None:
        adam_rate = ADAM_SHARE_OF_MUON_RATE * optimizer.learning_rate
    momentum = muon_momentum(optimizer) if optimizer.name == "muon" else optimizer.momentum
    return Hyperparameters(
        seed=spec.seed,
        warmup_steps=max(optimizer.warmup_steps, 1),
        decay_start=start,
        decay_steps=max(end - start, 1),
        final_fraction=float(optimizer.final_fraction),
        learning_rate=float(optimizer.learning_rate),
        adam_learning_rate=float(adam_rate),
        weight_decay=float(optimizer.weight_decay),
        clip_norm=float(optimizer.clip_norm or math.inf),
        b1=DecayRate.of(optimizer.b1),
        b2=DecayRate.of(optimizer.b2),
        momentum=DecayRate.of(momentum or 0.0),
        ema=DecayRate.of(spec.ema or 0.0),
        log_ema=math.log(spec.ema) if spec.ema else -math.inf,
    )


def muon_momentum(spec: OptimizerSpec) -> float:
    return MUON_MOMENTUM if spec.momentum is None else spec.momentum


def pack(values: Hyperparameters) -> Packed:
    leaves = jax.tree.leaves(values)
    floats = [x for x in leaves if isinstance(x, float)]
    with np.errstate(over="ignore"):
        rounded = np.array(floats, jax.dtypes.canonicalize_dtype(np.float64))
    integers = np.array([x for x in leaves if isinstance(x, int)], np.uint32)
    return Packed(integers.view(np.int32), rounded)


def unpack(packed: Packed) -> Hyperparameters:
    """The floats are weakly typed, like Python's, so that they widen nothing in 64-bit mode."""
    integers = iter(packed.integers)
    floats = iter(_convert_element_type(packed.floats, packed.floats.dtype, weak_type=True))
    like = hyperparameters_of(JobSpec(task="", batch_size=1))
    values = jax.tree.map(lambda x: next(integers if isinstance(x, int) else floats), like)
    return Hyperparameters(*values)
