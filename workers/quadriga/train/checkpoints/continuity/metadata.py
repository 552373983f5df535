"""What a checkpoint records of its job, and whether a job may go on from one."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quadriga.train.checkpoints.continuity import data_identity
from quadriga.train.checkpoints.continuity.data_identity import Identity, change_since
from quadriga.train.checkpoints.format import Manifest
from quadriga.train.checkpoints.loading import find_checkpoint, open_weights, without_copies
from quadriga.train.checkpoints.store import StoredCheckpoint
from quadriga.train.core.arrays import Weights
from quadriga.train.core.gang import Gang
from quadriga.train.core.task import Task
from quadriga.train.data.shuffle import SHUFFLE_VERSION
from quadriga.train.models.layout import Leaves, ModelLayout
from quadriga.train.planning.plan import Plan
from quadriga.train.planning.pretrained import (
    check_stays_saved,
    fitting_weights,
    task_weights,
    with_left_out,
)
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, spec_to_dict

ALLOWED_DATA = "allowed-data.json"
"""In a checkpoint's folder: the other data that its job may go on with."""


def manifest_for(plan: Plan, step: int, data: Identity, programs: dict[str, str]) -> Manifest:
    return Manifest(
        step=step,
        time=0.0,
        job=spec_to_dict(plan.spec),
        microbatch_size=plan.parallel.microbatching.microbatch_size,
        shuffle_version=SHUFFLE_VERSION,
        model_keys={name: list(path) for name, path in plan.model.layout.paths.items()},
        metadata=dict(plan.task.metadata),
        evaluation={},
        data=data,
        programs=programs,
        origin=plan.data.train.origin.to_json(plan.spec.batch_size),
        weights_fingerprint=_recorded_fingerprint(plan.task),
        copies=list(plan.task.copies),
    )


def check_continues(spec: JobSpec, stored: StoredCheckpoint, *, is_fork: bool = False) -> None:
    manifest, url = stored.manifest, stored.folder.url
    if manifest.shuffle_version != SHUFFLE_VERSION:
        raise InputError(f"{url} follows a data order that this Quadriga lacks. Upgrade it.")
    if spec.steps and manifest.step > spec.steps:
        raise InputError(f"{url} is already past step {spec.steps}. Ask for more steps.")
    for key in ("seed", "batch_size"):
        if manifest.job[key] != getattr(spec, key) and not is_fork:
            raise InputError(
                f"{url} was written with {key} {manifest.job[key]}, which decides the order of "
                f"the data. Keep that {key}, or fork the job."
            )


def task_to_resume(task: Task, manifest: Manifest) -> Task:
    return (task.resumed_as and task.resumed_as(manifest.metadata)) or task


def check_task(task: Task, manifest: Manifest, *, is_trial: bool = False) -> None:
    """Refuses a checkpoint whose weights would mean something else to this task.

    For a trial, the checkpoint is of another step than the one that the task will go on from.
    """
    if task.check_metadata:
        task.check_metadata(manifest.metadata)
    if is_trial and not _recorded_fingerprint(task):
        return  # By that step, a fork of the checkpoint's job may be saving the whole model.
    was, now = manifest.weights_fingerprint, task.weights_fingerprint
    if not was and _recorded_fingerprint(task):
        raise InputError(
            "The checkpoint holds the whole model, and with weights_fingerprint this task takes "
            "its frozen leaves from `weights` instead. Remove weights_fingerprint, or start a new "
            "job whose `weights` give that model, as `load_params` or `quadriga export` does."
        )
    if was and not now:
        raise InputError(
            "The checkpoint leaves out its frozen weights, and this task has no "
            f"weights_fingerprint. Give it those `weights` and the weights_fingerprint {was!r}. "
            "To train them, leave them out of its `freeze`."
        )
    if was and was != now:
        raise InputError(
            f"The checkpoint was trained on frozen weights with the weights_fingerprint {was!r}, "
            f"and this task has {now!r}. Put those weights back, or start a new job."
        )


def _recorded_fingerprint(task: Task) -> str:
    """A task that freezes nothing saves everything, so its checkpoints need no `weights`."""
    return (task.weights_fingerprint or "") if task.freeze else ""


def whole_model(plan: Plan, manifest: Manifest, saved: Weights, leaves: Leaves) -> Weights:
    return with_left_out(plan.task, plan.model.layout, saved, manifest.left_out(leaves), leaves)


def check_data(
    plan: Plan,
    stored: StoredCheckpoint | None,
    gang: Gang,
    warn: Callable[[str], None],
    *,
    is_fork: bool = False,
) -> Identity:
    """Returns what the next checkpoints record. Only the leader looks at the data."""
    saved, metadata = (stored.manifest.data, stored.manifest.metadata) if stored else ({}, {})
    if stored:
        check_task(plan.task, stored.manifest)
    change = gang.first_text(change_since(saved, plan, metadata) if gang.is_leader else "")
    is_allowed = is_fork or plan.spec.checkpoint.allow_changed_data
    if change and stored:
        what = f"The training data has changed since step {stored.id.step} was saved: {change}."
        if not is_allowed and not gang.gather(gang.is_leader and _was_allowed(stored, plan))[0][0]:
            raise InputError(
                f"{what} Going on would repeat or skip examples. Put the data back, or go on with "
                "the new data by `quadriga resume ID --allow-changed-data` (for fit: "
                "checkpoint={'allow_changed_data': True})."
            )
        warn(what)
    has_same_fingerprint = saved.get("fingerprint") == plan.task.data_fingerprint
    still_fits = not change and has_same_fingerprint and data_identity.is_complete(saved)
    if still_fits or not gang.is_leader:
        return saved
    identity = data_identity.identify(plan)
    if change and stored and is_allowed:
        allowed = {"data": identity, "metadata": dict(plan.task.metadata)}
        with contextlib.suppress(OSError):  # At worst, the user is asked again.
            stored.folder.write(ALLOWED_DATA, json.dumps(allowed, default=repr).encode())
    return identity


def _was_allowed(stored: StoredCheckpoint, plan: Plan) -> bool:
    """Whether this is the very data that an earlier attempt was allowed to go on with."""
    try:
        allowed = json.loads(stored.folder.read(ALLOWED_DATA))
    except (OSError, ValueError):
        return False
    return not change_since(allowed["data"], plan, allowed["metadata"])


def first_weights(
    task: Task,
    url: str | None,
    layout: ModelLayout,
    leaves: Leaves,
    warn: Callable[[str], None] = lambda message: None,
) -> Weights:
    """The weights that a fresh job takes in place of `init`'s `leaves`, checked against those.

    `url` is what `resolve_init_from` returned.
    """
    own = {name: leaf for name, leaf in leaves.items() if name not in task.copies}
    if url is None:
        given = task_weights(task, layout, own)
    else:
        given = _checkpoint_weights(task, url, layout, own, warn)
    return {**given, **{copy: given[name] for copy, name in task.copies.items() if name in given}}


def _checkpoint_weights(
    task: Task, url: str, layout: ModelLayout, leaves: Leaves, warn: Callable[[str], None]
) -> Weights:
    with _blaming_init_from():
        manifest = find_checkpoint(url)[1]
        weights = without_copies(open_weights(url), manifest)
        check_task(task, manifest)
    check_stays_saved(task, layout, weights)
    weights = with_left_out(task, layout, weights, manifest.left_out(leaves), leaves)
    own = json.loads(json.dumps(dict(task.metadata), default=repr))
    if not task.check_metadata and (differing := list(_differing(manifest.metadata, own))):
        warn(f"init_from: the task that wrote {url} differs in its {', '.join(differing)}.")
    return fitting_weights(layout, weights, leaves, f"init_from ({url})")


def resolve_init_from(spec: JobSpec, gang: Gang) -> str | None:
    """The leader picks the checkpoint, since a job that still runs may save at any time."""
    if spec.init_from is None:
        return None
    with _blaming_init_from():
        return gang.first_text(find_checkpoint(spec.init_from)[0].url)


@contextlib.contextmanager
def _blaming_init_from() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"init_from: {error}") from error


def _differing(was: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Dotted keys. What only one side has is no difference."""
    for key, value in now.items():
        before = was.get(key, value)
        if isinstance(before, dict) and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _differing(before, value))
        elif before != value:
            yield key
