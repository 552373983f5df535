"""`quadriga check`: what a job would train, found by tracing it."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from quadriga.train.analysis.weight_uses import MatrixAxes
from quadriga.train.checkpoints.continuity.metadata import first_weights, resolve_init_from
from quadriga.train.checkpoints.reading import read_whole
from quadriga.train.core.arrays import Weights
from quadriga.train.core.errors import TaskError, explained
from quadriga.train.core.gang import Gang
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.core.metrics import Metric
from quadriga.train.core.task import Task, eval_label
from quadriga.train.core.tree_paths import natural_order
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import open_source
from quadriga.train.models.layout import Leaves, ModelLayout
from quadriga.train.parallel.footprint import footprint_of, limit_bytes
from quadriga.train.planning.hyperparameters import hyperparameters_of, pack, unpack
from quadriga.train.planning.init import computed_model, traced_model
from quadriga.train.planning.lengths import training_padding
from quadriga.train.planning.model_plan import untraced_layout
from quadriga.train.planning.objective import Objective
from quadriga.train.planning.plan import Plan, default_microbatch_size, make_plan, model_for_data
from quadriga.train.planning.pretrained import left_out_warning
from quadriga.train.planning.sharding_rules import Partition
from quadriga.train.planning.state import (
    TrainState,
    initial_state,
    state_partitions,
    widened,
    with_narrow_frozen,
)
from quadriga.train.planning.tracing import as_only_device, with_loss_axis
from quadriga.train.reporting.trackers.remote import missing_libraries
from quadriga.train.run import eval_checks, lint, oom_advice
from quadriga.train.run.task_loader import load_task
from quadriga.train.step.strategies import Replicated
from quadriga.train.step.train_step import train_step
from quadriga.train.step.trainer import Trainer, gradient_function
from quadriga.train.tools.command import run_command
from quadriga.train.tools.try_on_eval import try_on_eval
from quadriga.wire import metric_names
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import BUILT_IN_TASKS, JOB_ID, JobSpec, most_devices, parse_spec

LARGEST_INITIALISED_MODEL = 50_000_000
"""A model with more numbers is checked by its shapes alone."""

_ID_IS_NOT_LOOKED_UP = (
    "init_from is a job's id, which `check` does not look up. To check those weights, add "
    "--set init_from=PATH with the checkpoint that `quadriga status` shows."
)


def check(
    task: Task, spec: JobSpec, devices: Sequence[Any] = (), device_bytes: int | None = None
) -> dict[str, Any]:
    """Reports on a job. With `devices`, which stand in for the job's, it also compiles the step."""
    is_small = _is_small(task, spec)
    plan, initial = make_plan(task, spec, most_devices(spec), needs_values=is_small)
    if is_small and not initial.has_values and not task.weights:  # As under fsdp.
        initial = computed_model(task, spec.seed)
    leaves = initial.leaves
    with explained():
        state = jax.eval_shape(functools.partial(initial_state, plan.update_rule), leaves)
        step_metrics = _step_metric_names(plan, state)
    eval_metrics = eval_checks.check_evaluation(plan, leaves)
    if task.on_eval and is_small:
        values = leaves if initial.has_values else computed_model(task, spec.seed).leaves
        eval_metrics = try_on_eval(plan, values)
    warnings = lint.find_warnings(plan, leaves, has_values=initial.has_values)
    warnings += missing_libraries(spec).values()
    if task.on_eval and not is_small and spec.task not in BUILT_IN_TASKS:
        warnings.append("on_eval was not tried, since the model is too large to be made here.")
    given: Weights = {}
    report: dict[str, Any] = {}
    if JOB_ID.fullmatch(spec.init_from or ""):
        warnings.append(_ID_IS_NOT_LOOKED_UP)
    elif spec.init_from:
        given = _first_weights(task, spec, plan.model.layout, state.model, warnings)
    elif task.weights and spec.task not in BUILT_IN_TASKS:  # Those give all, by a long download.
        given = _first_weights(task, spec, plan.model.layout, state.model, warnings)
        warnings += filter(None, [left_out_warning(plan.model.layout, given, plan.model.frozen)])
        report["from_init"] = sorted(leaves.keys() - given.keys(), key=natural_order)
    elif task.weights_dtype:
        given = {name: x.update(dtype=task.weights_dtype) for name, x in state.model.items()}
    stored = with_narrow_frozen(plan.update_rule, state, given)
    shown = leaves | {name: stored.model[name] for name in plan.model.frozen.intersection(given)}
    names = sorted(leaves, key=natural_order)
    report |= {
        "devices": most_devices(spec),
        "microbatch_size": plan.parallel.microbatching.microbatch_size,
        "steps": plan.spec.steps,
        "epochs": plan.epochs,
        "sources": _sources(plan),
        "parameters": [_describe(plan, name, shown[name]) for name in names],
        "bytes_per_device": _memory(plan, stored, state.model),
        "flops_per_step": plan.flops_per_step,
        "padding": _padding(plan),
        "preview": _preview(task),
        "metrics": [*step_metrics, *eval_metrics],
        "warnings": warnings,
    }
    if not devices:
        return report
    is_real_size = devices[0].platform != "cpu"
    try:
        trainer = Trainer(plan, initial, devices)
        trainer.placement.expect(given)
        needed = footprint_of(trainer.lower_ahead().compile())
    except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, InputError) or is_real_size or spec.resources.platform == "cpu":
            raise
        cause = str(error).partition("\n")[0]  # Such as a kernel that only an accelerator has.
        warnings.append(f"The step does not compile for this host's CPU: {cause}")
        return report
    limit = device_bytes or (limit_bytes(devices) if is_real_size else None)
    if limit and needed.total > oom_advice.USABLE_SHARE * limit:
        measure = functools.partial(oom_advice.measure, task, devices=devices, given=given)
        fix = oom_advice.advice(spec, len(devices), limit, measure)
        warnings.append(f"A step needs {oom_advice.gigabytes(needed.total)}. {fix}")
    figures = needed._asdict() | {"total": needed.total}
    return report | {"xla_bytes_per_device": figures, "compiled_for": devices[0].device_kind}


def run_eagerly(task: Task, spec: JobSpec) -> dict[str, Any]:
    """Computes the first microbatch's loss without jit, so that a debugger can show its arrays."""
    if JOB_ID.fullmatch(spec.init_from or ""):
        raise InputError(_ID_IS_NOT_LOOKED_UP)
    size = spec.microbatch_size or default_microbatch_size(spec, 1)
    with explained():
        layout, leaves, *_ = computed_model(task, spec.seed)
        layout = untraced_layout(task, spec, layout)
        for name, array in _first_weights(task, spec, layout, leaves, warnings=[]).items():
            leaves[name] = jnp.asarray(read_whole(array), leaves[name].dtype)
        source, count = open_source(task, "train_data"), spec.batch_size // size
        loader = DataLoader(source, spec.seed, Microbatching(size, count, 1), train=True)
        model_at = model_for_data(layout, leaves)
        loader = dataclasses.replace(loader, padding=training_padding(task, loader, model_at))
        rows = loader.microbatch(1, 0, model_at)
        objective = Objective(task.loss, layout, source.fields)
        key = microbatch_key(stream_key(spec.seed, KeyStream.TRAIN_LOSS), 1, 0)

        def measure(batch: dict[str, jax.Array]) -> dict[str, Metric]:
            if field := source.precomputed_field:
                collected = objective(leaves, batch, key, jnp.int32(0), train=False).collected
                batch = batch | {name: collected[name] for name in collected.keys() & {field}}
            result = objective(leaves, batch, key, jnp.int32(1), train=True)
            return {metric_names.LOSS: result.loss, **result.aux}

        batch = jax.tree.map(jnp.asarray, rows)
        with jax.disable_jit():
            metrics = with_loss_axis(task, lambda axis: as_only_device(axis, measure, batch))
    values = {name: float(metric.compute()) for name, metric in metrics.items()}
    return {"microbatch_size": size, "values": values}


def _first_weights(
    task: Task, spec: JobSpec, layout: ModelLayout, leaves: Leaves, warnings: list[str]
) -> Weights:
    """Opens the weights that replace `init`'s, if any, and checks them by their shapes."""
    source = resolve_init_from(spec, Gang(jax.devices()))
    return first_weights(task, source, layout, leaves, warnings.append)


def _sources(plan: Plan) -> list[dict[str, Any]]:
    """What the whole job takes from each source of a mixture."""
    mixture, taken = (
        plan.data.train.source,
        plan.data.train.origin.mixing.consumed_by(plan.examples),
    )
    return [
        {
            "name": name,
            "share": float(mixture.shares[name]),
            "examples": member.size,
            "taken": taken[name],
            "epochs": taken[name] / member.size if member.size else None,
        }
        for name, member in mixture.members.items()
    ]


def _padding(plan: Plan) -> dict[str, Any] | None:
    if not (padding := plan.data.train.padding):
        return None
    held_out = {eval_label(name): loader.padding for name, loader in plan.data.eval_sets.items()}
    return {
        "fields": list(padding.ragged),
        "lengths": list(padding.lengths),
        "evaluation": {label: own.lengths[0] for label, own in held_out.items() if own},
    }


def _preview(task: Task) -> list[dict[str, Any]]:
    with explained():
        parts = list(task.preview() if task.preview else ())
    if not all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
        raise TaskError(
            f"{task.defined_at}: preview must return pairs of a text and whether it is learned, "
            "such as [('Q: ', False), ('A', True)]."
        )
    return [{"text": str(text), "learned": bool(learned)} for text, learned in parts]


def _is_small(task: Task, spec: JobSpec) -> bool:
    """An init that cannot be traced counts as small, so that it is run and shows any mistake."""
    traced = traced_model(task, spec.seed)
    return not traced or sum(x.size for x in traced.leaves.values()) <= LARGEST_INITIALISED_MODEL


def _step_metric_names(plan: Plan, state: TrainState) -> list[str]:
    batch = {name: rows[None] for name, rows in plan.data.sample.items()}
    # Every strategy reports the same names, and the replicated one is traced without devices.
    strategy = Replicated(plan.parallel, gradient_function(plan))
    hyper = unpack(pack(hyperparameters_of(plan.spec)))
    step = functools.partial(train_step, strategy, plan.update_rule, hyper, stores_updates=True)
    trace = jax.make_jaxpr(step, axis_env=plan.parallel.axis_env, return_shape=True)
    _, (_, output) = trace(state, batch)
    lengths = [metric_names.PADDED_LENGTH] if plan.data.train.padding else []
    return [*output.names, metric_names.DATA_WAIT_SECONDS, *lengths]


def _describe(plan: Plan, name: str, leaf: Any) -> dict[str, Any]:
    if name in plan.model.trained:
        role = "trained"
    elif name in plan.model.frozen:
        role = "frozen"
    elif name in plan.model.trace.result.changed:
        role = "state"
    else:
        role = "no gradient" if name in plan.model.layout.parameters else "constant"
    rule, is_trained = plan.update_rule, role == "trained"
    matrix = rule.muon_matrix(name) if is_trained else None
    return {
        "name": name,
        "shape": list(leaf.shape),
        "dtype": str(leaf.dtype),
        "trained": is_trained,
        "role": role,
        "decays": is_trained and rule.decays(name),
        "optimizer": next((glob for glob, own in rule.groups.items() if name in own), None),
        "muon": matrix and _as_matrices(leaf.shape, matrix),
        "sharding": _sharding(plan, plan.parallel.partitions[name]),
    }


def _as_matrices(shape: tuple[int, ...], matrix: MatrixAxes) -> dict[str, int]:
    axes = {"matrices": matrix.stack_axes(shape), **matrix._asdict()}
    return {key: math.prod(shape[axis] for axis in group) for key, group in axes.items()}


def _sharding(plan: Plan, partition: Partition) -> str:
    axes = {"fsdp": partition.fsdp_axis, "tensor": partition.tensor_axis}
    parts = partition.parts(plan.parallel.dims)
    words = [f"axis {i} in {parts[i]} ({by})" for by, i in axes.items() if i is not None]
    return ", ".join(words) or "replicated"


def _memory(plan: Plan, whole: TrainState, leaves: Leaves) -> dict[str, int]:
    """Estimates each device's bytes from shapes alone. `leaves` are as the loss sees them."""
    dims, batching = plan.parallel.dims, plan.parallel.microbatching

    def size_of(tree: Any) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    def shard(like: Any, partition: Partition) -> Any:
        return jax.ShapeDtypeStruct(partition.shard_shape(dims), like.dtype)

    state = jax.tree.map(shard, whole, state_partitions(plan.update_rule, dims, whole))
    # Beside a microbatch's gradient lies a running sum, or a deterministic job's stack of sums.
    sums = batching.per_device.bit_length() if batching.deterministic else batching.per_device > 1
    return {
        "model": size_of(state.model),
        "gradients": (1 + sums) * size_of(jax.eval_shape(widened, plan.model.params(state.model))),
        "optimizer": size_of((state.optimizer, state.ema)),
        "batch": batching.per_device * size_of(plan.data.sample),
        "activations": size_of(_saved_for_backward(plan, leaves)),
    }


def _saved_for_backward(plan: Plan, leaves: Leaves) -> list[Any]:
    """Lists the residuals of the forward pass. The compiler's fusion will remove some."""
    objective = functools.partial(plan.model.objective, train=True)

    def saved(leaves: Leaves, batch: Any, key: jax.Array) -> list[jax.Array]:
        def loss(params: Leaves) -> Any:
            return objective(leaves | params, batch, key, jnp.int32(1)).loss.total

        inputs = {id(leaf) for leaf in jax.tree.leaves((leaves, batch))}
        residuals = jax.tree.leaves(jax.vjp(loss, plan.model.params(leaves))[1])
        return [residual for residual in residuals if id(residual) not in inputs]

    trace = jax.make_jaxpr(saved, axis_env=plan.parallel.axis_env, return_shape=True)
    return list(trace(leaves, plan.data.sample, jax.random.key(0))[1])


def _devices_like_the_jobs(spec: JobSpec) -> Sequence[Any]:
    """Takes this host's accelerators if they suit the job and are enough, and else CPU devices."""
    count, platform = most_devices(spec), spec.resources.platform or "cpu"
    jax.config.update("jax_num_cpu_devices", count)
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() == platform and jax.local_device_count() >= count:
        return list(jax.local_devices()[:count])
    jax.config.update("jax_default_device", "cpu")
    return list(jax.devices("cpu"))


def main(
    job: dict[str, Any], eager: bool, compiles: bool = True, device_bytes: int | None = None
) -> dict[str, Any]:
    spec = parse_spec(job)
    devices = _devices_like_the_jobs(spec)
    task = load_task(spec)
    if eager:
        return run_eagerly(task, spec)
    return check(task, spec, devices if compiles else (), device_bytes)


if __name__ == "__main__":
    run_command(main)
