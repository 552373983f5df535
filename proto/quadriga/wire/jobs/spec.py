"""A job's settings, their defaults and their rules, as in docs/researcher/job-file.md."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, cast

from quadriga.wire import metric_names
from quadriga.wire.errors import InputError, one_of
from quadriga.wire.jobs import schema
from quadriga.wire.jobs.schema import Bounds
from quadriga.wire.jobs.sweep_spec import FIRST_RUNG_SHARE, SweepSpec, completed_sweep

BUILT_IN_TASKS = {
    "lm": "quadriga.lm:build",
    "dpo": "quadriga.lm.dpo.task:build",
    "grpo": "quadriga.lm.grpo.task:build",
}
MAX_NAME_LENGTH = 200
LENGTH_KEYS = ("steps", "epochs")
# The trials of a sweep have these in common.
_UNSWEPT_KEYS = (
    "name",
    "eval_every",
    "priority",
    "secrets",
    "files",
    "init_from",
    "checkpoint",
    "sweep",
)
_MAX_PARAMETER_DEPTH = 8
JOB_ID = re.compile(r"[0-9a-f]{12}")

# Narrower than str.isprintable, which refuses joined emoji and the spaces of other scripts.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

# Steps and example counts are int32 on the devices.
MAX_COUNT = 2**31 - 1
Count = Annotated[int, Bounds(at_least=1, below=MAX_COUNT + 1)]
CountOrZero = Annotated[int, Bounds(at_least=0, below=MAX_COUNT + 1)]
Positive = Annotated[float, Bounds(above=0)]
NonNegative = Annotated[float, Bounds(at_least=0)]
Decay = Annotated[float, Bounds(at_least=0, below=1)]
Axis = Annotated[int, Bounds(at_least=-32, below=32)]


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    name: Literal["sgd", "adamw", "muon"] = "adamw"
    learning_rate: NonNegative = 1e-3
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    warmup_steps: CountOrZero = 0
    schedule_steps: Count | None = None
    decay_fraction: Annotated[float, Bounds(above=0, below=1)] | None = None
    final_fraction: Decay = 0.0
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = None
    momentum: Decay | None = None
    b1: Decay = 0.9
    b2: Decay = 0.999
    adam_learning_rate: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class ParallelismSpec:
    strategy: Literal["shard_map", "pmap", "fsdp"] = "shard_map"
    within_host: bool = False
    tensor: Count = 1
    tensor_rules: dict[str, Axis] = field(default_factory=dict)

    @property
    def is_sharded(self) -> bool:
        """Whether the state is cut across the devices."""
        return self.strategy == "fsdp" or self.tensor > 1


@dataclass(frozen=True, kw_only=True)
class ResourceSpec:
    devices: Count | None = None
    min_devices: Count | None = None
    max_devices: Count | None = None
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def fewest(self) -> int:
        return self.devices or self.min_devices or 1

    @property
    def most(self) -> int:
        return self.devices or self.max_devices or 1

    @property
    def is_sized(self) -> bool:
        """Whether the job names a device count or range."""
        return bool(self.devices or self.max_devices)


@dataclass(frozen=True, kw_only=True)
class CheckpointSpec:
    every: Count | None = None
    keep: Count = 3
    best: str | None = None
    best_mode: Literal["min", "max"] = "min"
    allow_changed_data: bool = False

    def score(self, evaluation: Mapping[str, float]) -> float:
        """Lower is better. It is infinite without a finite value of the metric `best`."""
        value = evaluation.get(self.best or "", math.nan)
        return (value if self.best_mode == "min" else -value) if math.isfinite(value) else math.inf


@dataclass(frozen=True, kw_only=True)
class EarlyStoppingSpec:
    metric: str = metric_names.EVAL_LOSS
    patience: Count = 3
    mode: Literal["min", "max"] | None = None
    min_delta: NonNegative = 0.0

    @property
    def direction(self) -> Literal["min", "max"]:
        return self.mode or metric_names.usual_mode(self.metric) or "min"


@dataclass(frozen=True, kw_only=True)
class BadStepSpec:
    max_in_a_row: Count = 10
    skip_spikes: bool = False


@dataclass(frozen=True, kw_only=True)
class RetrySpec:
    errors: CountOrZero = 0
    failures: CountOrZero = 10
    preemptions: CountOrZero = 1000


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    task: str
    steps: Count = 0
    """It is 0 in a job with `epochs`, until the trainer has seen the data."""
    epochs: Positive | None = None
    batch_size: Count
    name: str = "job"
    args: dict[str, Any] = field(default_factory=dict)
    microbatch_size: Count | None = None
    seed: Annotated[int, Bounds(at_least=0, below=2**32)] = 0
    optimizer: OptimizerSpec = OptimizerSpec()
    freeze: tuple[str, ...] = ()
    ema: Decay | None = None
    parallelism: ParallelismSpec = field(default_factory=ParallelismSpec)
    precision: Literal["float32", "bfloat16"] | None = None
    """Unset, products are JAX's default: TF32 on a recent GPU, and bfloat16 on a TPU."""
    deterministic: bool = False
    resources: ResourceSpec = field(default_factory=ResourceSpec)
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    eval_every: Count | None = None
    early_stopping: EarlyStoppingSpec | None = None
    checkpoint: CheckpointSpec = CheckpointSpec()
    priority: Annotated[int, Bounds(at_least=-(2**31), below=2**31)] = 0
    files: tuple[str, ...] = ()
    diagnostics_every: CountOrZero = 10
    bad_steps: BadStepSpec = BadStepSpec()
    tensorboard: bool = False
    track: tuple[Literal["wandb", "mlflow"], ...] = ()
    retries: RetrySpec = RetrySpec()
    hang_timeout_seconds: Positive | None = None
    start_timeout_seconds: Positive | None = None
    save_timeout_seconds: Positive | None = None
    init_from: str | None = None
    sweep: SweepSpec | None = None

    @property
    def watched_metrics(self) -> dict[str, str]:
        """The evaluation's metrics that the job goes by, under the keys that name them."""
        stops_by = self.early_stopping.metric if self.early_stopping else None
        named = {"early_stopping.metric": stops_by, "checkpoint.best": self.checkpoint.best or None}
        return {key: metric for key, metric in named.items() if metric is not None}

    @property
    def retention(self) -> CheckpointSpec:
        """`checkpoint`, whose best goes by early stopping unless it names another metric."""
        stopping = self.early_stopping
        if stopping is None or self.checkpoint.best not in (None, stopping.metric):
            return self.checkpoint
        best, mode = stopping.metric, stopping.direction
        return dataclasses.replace(self.checkpoint, best=best, best_mode=mode)


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    """The keys of a job that a resume may change."""

    parallelism: ParallelismSpec = field(default_factory=ParallelismSpec)
    precision: Literal["float32", "bfloat16"] | None = None
    microbatch_size: Count | None = None
    deterministic: bool = False


def parse_spec(raw: object) -> JobSpec:
    """Checks a job's keys and fills in the defaults. Raises InputError."""
    sweep = _read_sweep(raw)
    if sweep:
        raw = _with_swept_keys(cast(Any, raw), sweep)
    spec = dataclasses.replace(schema.read(JobSpec, raw), sweep=sweep)
    _check_length(spec)
    spec = _with_stop_early(spec)
    _check_names(spec)
    _check_resources(spec.resources)
    _check_parallelism(spec)
    _check_batch(spec)
    _check_optimizer(spec.optimizer)
    _check_evaluation(spec)
    if not (cast(Any, raw).get("checkpoint") or {}).get("best_mode"):
        spec = dataclasses.replace(spec, checkpoint=_with_usual_mode(spec))
    _check_modes(spec)
    if sweep and "steps" in sweep.parameters:
        return spec  # Each trial's schedule follows its own steps.
    # Fix the schedule's length, so that extending the job later does not raise the rate again.
    schedule_steps = spec.optimizer.schedule_steps or spec.steps or None
    optimizer = dataclasses.replace(spec.optimizer, schedule_steps=schedule_steps)
    return dataclasses.replace(spec, optimizer=optimizer)


def spec_to_dict(spec: JobSpec) -> dict[str, Any]:
    """Returns the keys from which `parse_spec` would build the same job."""
    keys = dataclasses.asdict(spec) | {"steps": spec.steps or None}
    if not spec.sweep:
        del keys["sweep"]
    return keys


def most_devices_that_divide(spec: JobSpec, available: int) -> int:
    """Returns the most devices that share the job's microbatches, or else its examples, evenly."""
    units = spec.batch_size // (spec.microbatch_size or 1)
    tensor = spec.parallelism.tensor
    if available < tensor:
        raise InputError(
            f"parallelism.tensor {tensor} needs {tensor} devices, and there are only {available}."
        )
    return tensor * max(n for n in range(1, available // tensor + 1) if units % n == 0)


def most_devices(spec: JobSpec) -> int:
    """Returns the most devices that a job may get. Without `resources`, that is its `tensor`."""
    return max(spec.resources.most, spec.parallelism.tensor)


def accumulation_rounds(microbatches: int, devices: int, deterministic: bool) -> int:
    """Returns the most microbatches that any one device takes in a step."""
    fewest = -(-microbatches // devices)
    if not deterministic or devices == 1:
        return fewest
    # Deterministic sums follow a fixed binary tree, and each device must take a whole subtree.
    return 1 << (fewest - 1).bit_length()


def _read_sweep(raw: object) -> SweepSpec | None:
    if not isinstance(raw, Mapping) or raw.get("sweep") is None:
        return None
    sweep = schema.read(SweepSpec, raw["sweep"], "sweep.")
    return completed_sweep(sweep, {key: _swept_type(key) for key in sweep.parameters})


def _swept_type(key: str) -> object:
    path = key.split(".")
    try:
        if not all(path) or len(path) > _MAX_PARAMETER_DEPTH or _CONTROL.search(key):
            raise InputError("Name a key of the job, as in optimizer.learning_rate.")
        schema.check_path(JobSpec, path)
        if path[0] in _UNSWEPT_KEYS:
            raise InputError(f"All trials have the same {path[0]}.")
    except InputError as error:
        raise InputError(f"sweep.parameters has {key!r}. {error}") from None
    return schema.leaf_type(JobSpec, path)


def _with_swept_keys(raw: Mapping[str, Any], sweep: SweepSpec) -> dict[str, Any]:
    """Lets a job leave out the keys that it must have, if its sweep gives them."""
    keys, space = dict(raw), sweep.space
    for key in ("task", "batch_size", *LENGTH_KEYS):
        if key in space and keys.get(key) is None:
            keys[key] = space[key].samples[0]
    return keys


def _with_stop_early(spec: JobSpec) -> JobSpec:
    """Trials stop at evaluations. `stop_early` is on if the job has them, and adds them if set."""
    if not spec.sweep:
        return spec
    if spec.sweep.stop_early is None:
        sweep = dataclasses.replace(spec.sweep, stop_early=bool(spec.eval_every))
        return dataclasses.replace(spec, sweep=sweep)
    if spec.eval_every or not spec.sweep.stop_early:
        return spec
    if not spec.steps:
        raise InputError(
            "sweep.stop_early compares trials at their evaluations, so a job with epochs needs "
            "eval_every. Set it to about 1/16 of a trial's steps."
        )
    return dataclasses.replace(spec, eval_every=math.ceil(spec.steps * FIRST_RUNG_SHARE))


def _check_length(spec: JobSpec) -> None:
    if spec.steps and spec.epochs:
        raise InputError("The job has both steps and epochs. Keep one of them.")
    if not spec.steps and not spec.epochs:
        raise InputError("The key 'steps' is required, or 'epochs' in its place.")


def _check_names(spec: JobSpec) -> None:
    if spec.task not in BUILT_IN_TASKS and not re.fullmatch(r"[^:]+:[^\W\d]\w*", spec.task):
        raise InputError(
            f"task is {spec.task!r}. Use {one_of(BUILT_IN_TASKS)}, a function in a file beside "
            "the job file (task.py:build) or one in a package (package.module:function)."
        )
    if not 0 < len(spec.name) <= MAX_NAME_LENGTH or _CONTROL.search(spec.name):
        raise InputError(f"name must be one line of 1 to {MAX_NAME_LENGTH} printable characters.")
    if spec.init_from is not None and (not spec.init_from or _CONTROL.search(spec.init_from)):
        raise InputError(
            f"init_from is {spec.init_from!r}. Give a checkpoint's path, or a job's id."
        )
    for key, names in (("env", spec.env), ("secrets", spec.secrets)):
        for name in names:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"{key} has {name!r}, which is no environment variable's name.")


def _check_evaluation(spec: JobSpec) -> None:
    for key, metric in spec.watched_metrics.items():
        if not metric.startswith("eval/"):
            raise InputError(
                f"{key} is {metric!r}. Name an evaluation metric, such as 'eval/{metric}'."
            )
    if spec.early_stopping and spec.eval_every is None:
        raise InputError("early_stopping needs eval_every, since its patience counts evaluations.")


def _with_usual_mode(spec: JobSpec) -> CheckpointSpec:
    """Fills in `best_mode` by the metric's name, unless early stopping's `mode` decides it."""
    stopping, best = spec.early_stopping, spec.checkpoint.best
    if not best or (stopping and stopping.metric == best):
        return spec.checkpoint
    mode = metric_names.usual_mode(best)
    if stopping and not mode:
        raise InputError(
            f"With early_stopping, the job's result is the checkpoint with the best {best}. Set "
            "checkpoint.best_mode to max or min."
        )
    return dataclasses.replace(spec.checkpoint, best_mode=mode or "min")


def _check_modes(spec: JobSpec) -> None:
    """Early stopping makes the best checkpoint the job's result, so no direction is guessed."""
    stopping, best = spec.early_stopping, spec.checkpoint.best
    if stopping is None:
        return
    if not stopping.mode and not metric_names.usual_mode(stopping.metric):
        raise InputError(
            f"The name {stopping.metric!r} does not say whether higher or lower is better. Set "
            "early_stopping.mode to max or min."
        )
    if (best, spec.checkpoint.best_mode, stopping.direction) == (stopping.metric, "max", "min"):
        raise InputError(
            f"checkpoint.best_mode is max for {best}, but early_stopping would seek its min. "
            "Give early_stopping.mode and checkpoint.best_mode the same value."
        )


def _check_resources(resources: ResourceSpec) -> None:
    if resources.devices and (resources.min_devices or resources.max_devices):
        raise InputError("resources takes devices, or min_devices and max_devices, not both.")
    if resources.min_devices and not resources.max_devices:
        raise InputError("resources.min_devices needs resources.max_devices too.")
    if resources.fewest > resources.most:
        raise InputError(
            f"resources.min_devices {resources.fewest} is above max_devices {resources.most}."
        )


def _check_parallelism(spec: JobSpec) -> None:
    parallelism, tensor = spec.parallelism, spec.parallelism.tensor
    if spec.deterministic and parallelism.is_sharded:
        raise InputError(
            "deterministic does not go with fsdp or tensor, whose sums depend on the number of "
            "devices. Remove one of them."
        )
    if tensor > 1 and parallelism.strategy == "pmap":
        raise InputError("parallelism.tensor needs the strategy shard_map or fsdp, not pmap.")
    if parallelism.within_host and parallelism.strategy != "fsdp":
        raise InputError("parallelism.within_host is for the strategy fsdp.")
    for key in ("devices", "min_devices", "max_devices"):
        if (count := getattr(spec.resources, key) or 0) % tensor:
            raise InputError(
                f"resources.{key} {count} is not a multiple of parallelism.tensor {tensor}. "
                f"Use {_nearest_multiples(count, tensor)}."
            )


def _check_batch(spec: JobSpec) -> None:
    batch, microbatch, tensor = spec.batch_size, spec.microbatch_size, spec.parallelism.tensor
    devices = most_devices(spec) // tensor
    takers = f"{devices} devices" if tensor == 1 else f"{devices} groups of {tensor} devices"
    if microbatch and batch % microbatch:
        raise InputError(
            f"batch_size {batch} is not a multiple of microbatch_size {microbatch}. Use "
            f"{_nearest_multiples(batch, microbatch)}, or a microbatch_size of {_divisors(batch)}."
        )
    if not microbatch and batch % devices:
        raise InputError(
            f"batch_size {batch} does not divide among {takers}. Use "
            f"{_nearest_multiples(batch, devices)}, or set microbatch_size to {_divisors(batch)}."
        )


def _check_optimizer(optimizer: OptimizerSpec) -> None:
    if optimizer.momentum is not None and optimizer.name == "adamw":
        raise InputError("optimizer.momentum is for sgd and muon. For adamw, set optimizer.b1.")
    if optimizer.decay_fraction is not None and optimizer.schedule != "wsd":
        raise InputError("optimizer.decay_fraction is for wsd. Set optimizer.schedule to that.")
    if optimizer.adam_learning_rate is not None and optimizer.name != "muon":
        raise InputError("optimizer.adam_learning_rate is for muon. Set optimizer.learning_rate.")


def _nearest_multiples(number: int, unit: int) -> str:
    below = number // unit * unit
    return one_of(multiple for multiple in (below, below + unit) if multiple)


def _divisors(number: int, at_most: int = 8) -> str:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return one_of(sorted({*small, *(number // n for n in small)})[:at_most])
