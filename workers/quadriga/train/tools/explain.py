"""`quadriga explain`: replays one step, and finds the examples and the layer behind it."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.checkpoints.continuity import metadata
from quadriga.train.checkpoints.continuity.data_succession import following_plain_data
from quadriga.train.checkpoints.format import Manifest, read_manifest
from quadriga.train.checkpoints.index import checkpoint_ids
from quadriga.train.checkpoints.parts import DamagedCheckpointError
from quadriga.train.checkpoints.reading import Contents
from quadriga.train.core.arrays import SavedState, Weights
from quadriga.train.core.gang import Gang
from quadriga.train.core.keys import KeyStream, microbatch_key, stream_key
from quadriga.train.core.norms import squares_by_layer
from quadriga.train.core.task import Task
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.position import START
from quadriga.train.data.sources.base import ReadRequest
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.objective import Batch
from quadriga.train.planning.plan import Plan, make_plan, model_for_data
from quadriga.train.planning.tracing import as_only_device
from quadriga.train.reporting.observer import Observer
from quadriga.train.run import streaming
from quadriga.train.run.precomputing import Precomputing
from quadriga.train.run.task_loader import load_task
from quadriga.train.step.trainer import Trainer
from quadriga.train.tools.command import run_command
from quadriga.train.tools.origin import find_origin, forward_order
from quadriga.wire import metric_names
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, parse_spec
from quadriga.wire.storage import Folder

STANDS_OUT_FACTOR = 10.0
HEALTHY_EXAMPLES = 8
_REPORTED = ("index", "source", "loss", "grad_norm", "non_finite_fields")


class Example(NamedTuple):
    index: int  # type: ignore[assignment]
    """Its row in the data set, or its number for a data function."""
    microbatch: int
    rows: Batch
    loss: float
    layer_norms: np.ndarray
    source: str | None = None
    """In a mixture, the source that `index` counts in."""

    @property
    def grad_norm(self) -> float:
        return float(np.linalg.norm(self.layer_norms))

    @property
    def size(self) -> float:
        """The gradient norm, or infinity if that or the loss is not finite."""
        return self.grad_norm if math.isfinite(self.loss + self.grad_norm) else math.inf

    @property
    def non_finite_fields(self) -> list[str]:
        return [name for name, column in self.rows.items() if not np.isfinite(column).all()]


def explain(
    task: Task,
    spec: JobSpec,
    step: int,
    location: Folder,
    microbatch_size: int | None,
    devices: Sequence[Any],
    forked_at: int = 0,
) -> dict[str, Any]:
    nearest = _nearest_checkpoint(location, step - 1)
    if (nearest[0].step if nearest else 0) < forked_at:
        raise InputError(
            f"{location.url} has no checkpoint from step {forked_at}, where the job was forked, to "
            f"step {step - 1}, and its own code cannot make one."
        )
    task = metadata.task_to_resume(task, nearest[0]) if nearest else task
    if nearest:
        metadata.check_task(task, nearest[0])
    names = nearest[0].array_names if nearest else None
    origin = nearest[0].position if nearest else START
    plan, initial = make_plan(
        task, spec, len(devices), microbatch_size=microbatch_size, saved_names=names, origin=origin
    )
    gang = Gang(devices)
    plan = following_plain_data(plan, nearest[0], gang) if nearest else plan
    trainer = Trainer(plan, initial, devices)
    start = nearest[0].step if nearest else 0
    steps = range(start + 1, step + 1)

    def place_state() -> tuple[str, Weights]:
        if not nearest:
            source = metadata.resolve_init_from(spec, gang)
            given = metadata.first_weights(task, source, plan.model.layout, initial.leaves)
            trainer.start(gang, given)
            return source or "", given
        manifest, saved = nearest
        given = metadata.whole_model(plan, manifest, saved["model"], initial.leaves)
        saved = {**saved, "model": given}
        if start == forked_at:
            trainer.take_over(saved)
        else:
            trainer.load(saved, location.url, manifest.job.get("precision"))
        streaming.seek(plan, manifest)
        return location.url, given

    precomputing = Precomputing(trainer, gang, Observer(), location, steps, saves=False)
    precomputing.around(place_state, initial, nearest[0] if nearest else None)
    with contextlib.closing(trainer.batches(steps)) as batches:
        for _ in range(start + 1, step):
            trainer.step(next(batches).result()).fetch_metrics()
        before = jax.tree.map(jnp.copy, trainer.placement.gather(trainer.state.model))
        rows = next(batches).result()
        metrics = trainer.step(rows).fetch_metrics()
    examples = _one_by_one(plan, before, step, trainer.length_of(rows))
    culprits = standing_out(examples)
    return {
        "step": step,
        "replayed_from": start,
        "loss": metrics[metric_names.LOSS],
        "grad_norm": metrics[metric_names.GRAD_NORM],
        "skipped": bool(metrics[metric_names.SKIPPED]),
        "batch_size": len(examples),
        "median_grad_norm": float(np.quantile([e.size for e in examples], 0.5, method="nearest")),
        "examples": [{key: getattr(e, key) for key in _REPORTED} for e in culprits],
        **_blame(plan, before, step, examples, culprits),
    }


def standing_out(examples: Sequence[Example]) -> list[Example]:
    """Lists the outliers, worst first. If no example is finite, lists those with bad inputs."""
    sizes = [example.size for example in examples if math.isfinite(example.size)]
    if not sizes:
        return [example for example in examples if example.non_finite_fields]
    # A high quantile, since the median is near 0 once most examples have been learnt.
    usual = float(np.quantile(sizes, 0.9, method="lower"))
    outliers = [example for example in examples if example.size > STANDS_OUT_FACTOR * usual]
    return sorted(outliers, key=lambda example: -example.size)


def _nearest_checkpoint(root: Folder, at_most: int) -> tuple[Manifest, SavedState] | None:
    earlier = [id_ for id_ in checkpoint_ids(root) if id_.step <= at_most]
    for id_ in sorted(earlier, key=lambda id_: (id_.step, id_.attempt), reverse=True):
        # A job that still runs may remove a checkpoint at any time.
        with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
            manifest = read_manifest(root / id_.name)
            contents = Contents(root / id_.name, manifest)
            contents.verify()
            return manifest, contents.state()
    return None


def _loss(plan: Plan, step: int, microbatch: Any, leaves: Leaves, rows: Batch) -> Any:
    key = microbatch_key(stream_key(plan.spec.seed, KeyStream.TRAIN_LOSS), step, microbatch)
    # Batch statistics of a single example would hide what is odd about it.
    train = not plan.model.trace.result.changed

    def total(leaves: Leaves, rows: Batch) -> Any:
        return plan.model.objective(leaves, rows, key, jnp.int32(step), train=train).loss.total

    return as_only_device(plan.model.trace.axis_name, total, leaves, rows)


def _one_by_one(plan: Plan, leaves: Leaves, step: int, length: int | None) -> list[Example]:
    @jax.jit
    def measure(leaves: Leaves, rows: Batch, microbatch: int) -> tuple[jax.Array, jax.Array]:
        def loss_of(params: Leaves) -> Any:
            return _loss(plan, step, microbatch, leaves | params, rows)

        loss, grads = jax.value_and_grad(loss_of)(plan.model.params(leaves))
        return loss, jnp.sqrt(squares_by_layer(grads, plan.model.layers))

    copies = 1
    try:
        jax.eval_shape(measure, leaves, {n: rows[:1] for n, rows in plan.data.sample.items()}, 0)
    except Exception:  # The loss fits only its own batch size.
        copies = plan.parallel.microbatching.microbatch_size
    loader, examples = plan.data.train.at_length(length), []
    every = range(plan.parallel.microbatching.microbatches)
    batches = loader.microbatches(step, every, model_for_data(plan.model.layout, leaves))
    for microbatch, batch in enumerate(batches):
        for row, index in enumerate(loader.indices(step, microbatch).tolist()):
            rows = {name: column[[row] * copies] for name, column in batch.items()}
            if loader.source.precomputed_field:
                rows = _read_alone(plan.data.train, np.full(copies, index))
            loss, norms = measure(leaves, rows, microbatch)
            norms = np.asarray(norms, np.float64) / copies
            source, number = loader.source.locate(index)
            examples.append(Example(number, microbatch, rows, float(loss) / copies, norms, source))
    return examples


def _read_alone(loader: DataLoader, indices: np.ndarray) -> Batch:
    rows = loader.source.read(ReadRequest(indices, loader.seed, KeyStream.TRAIN_DATA, 0))
    padding = loader.padding
    return padding.only(padding.lengths[-1]).pad(rows, str) if padding else rows


def _blame(
    plan: Plan, leaves: Leaves, step: int, examples: Sequence[Example], culprits: Sequence[Example]
) -> dict[str, Any]:
    """Finds where the worst example goes wrong: in the forward pass, or else the backward one."""
    worst = culprits[0] if culprits else max(examples, key=lambda example: example.size)
    if not culprits and math.isfinite(worst.size):
        return {"layer": None, "pass": None, "field": None, "operation": None}
    named = {id(example) for example in culprits}
    healthy = [e for e in examples if id(e) not in named and math.isfinite(e.size)]
    layer_of = {name: layer for layer, names in plan.model.layers.items() for name in names}
    loss = functools.partial(_loss, plan, step, worst.microbatch)
    references = [example.rows for example in healthy[:HEALTHY_EXAMPLES]]
    if origin := find_origin(loss, leaves, layer_of, worst.rows, references):
        return {**origin._asdict(), "pass": "forward"}
    usual = np.max([example.layer_norms for example in healthy], axis=0) if healthy else 1.0
    with np.errstate(all="ignore"):
        growth = np.where(np.isfinite(worst.layer_norms), worst.layer_norms / usual, math.inf)
    by_layer = dict(zip(plan.model.layers, np.nan_to_num(growth), strict=True))
    layers = [layer_of[n] for n in forward_order(loss, leaves, worst.rows) if n in layer_of]
    layer = max(reversed(layers), key=by_layer.__getitem__)
    return {"layer": layer, "pass": "backward", "field": None, "operation": None}


def main(
    job: dict[str, Any],
    step: int,
    location: str,
    microbatch_size: int | None,
    devices: int,
    forked_at: int = 0,
) -> dict[str, Any]:
    # As many as the job had: a loss with collectives depends on their number.
    jax.config.update("jax_num_cpu_devices", devices)
    spec = parse_spec(job)
    found = jax.local_devices()[:devices]
    return explain(
        load_task(spec), spec, step, Folder.at(location), microbatch_size, found, forked_at
    )


if __name__ == "__main__":
    run_command(main)
