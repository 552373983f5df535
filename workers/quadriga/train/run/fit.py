"""`fit`: the service's training loop in this process."""

import contextlib
import os
import signal
import tempfile
from dataclasses import replace
from typing import Any

import jax

from quadriga.train.checkpoints.claims import claimed_attempts
from quadriga.train.checkpoints.continuity.metadata import check_task, whole_model
from quadriga.train.checkpoints.format import read_manifest
from quadriga.train.checkpoints.index import checkpoint_ids, committed_ids
from quadriga.train.checkpoints.loading import find_checkpoint, open_weights
from quadriga.train.core.gang import Gang
from quadriga.train.core.keys import init_key
from quadriga.train.core.task import Task
from quadriga.train.run.assignment import Attempt
from quadriga.train.run.attempt import run_attempt
from quadriga.train.run.fit_fork import FitFork, open_fork, read_fork, train_fork
from quadriga.train.run.fit_result import FitResult, Recorder
from quadriga.train.run.legs import Leg
from quadriga.train.run.stop_request import StopRequest
from quadriga.train.step.trainer import Trainer
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JobSpec, most_devices_that_divide, parse_spec
from quadriga.wire.storage import Folder


def fit(
    task: Task,
    *,
    checkpoints: str | os.PathLike[str] | None = None,
    fork_from: str | os.PathLike[str] | None = None,
    fork_step: int | None = None,
    parent_task: Task | None = None,
    quiet: bool = False,
    **job_keys: Any,
) -> FitResult:
    """Trains `task` on this process's devices. `job_keys` are the keys of a job file.

    With `checkpoints`, a folder or bucket URL, it saves there and continues from there. A folder
    that holds other training is refused.
    With `fork_from`, another such folder, it starts from that one's whole state and history at
    `fork_step`, by default its newest checkpoint. A step that was not saved needs `parent_task`.
    An interrupt ends it early with the result so far; a second one raises as usual.
    """
    _check_tasks(task, parent_task)
    if fork_from is None and (fork_step is not None or parent_task):
        raise InputError("fork_step and parent_task need fork_from, the parent's checkpoints.")
    location = Folder.at(checkpoints) if checkpoints is not None else None
    spec = _spec(job_keys, location)
    recorder = Recorder(quiet)
    with contextlib.ExitStack() as stack:
        if fork_from is None:
            fork = read_fork(location) if location else None
        else:
            location = location or Folder.at(stack.enter_context(tempfile.TemporaryDirectory()))
            parent, can_replay = Folder.at(fork_from), parent_task is not None
            fork = open_fork(location, parent, fork_step, spec, can_replay=can_replay)
        spec = _with_schedule_so_far(spec, job_keys, location, fork)
        stop = stack.enter_context(contextlib.closing(StopRequest(signal.SIGINT)))

        def attempt(task: Task, spec: JobSpec, leg: Leg | None) -> tuple[Trainer, bool]:
            is_kept = checkpoints is not None
            next_one = replace(_next_attempt(location), leg=leg, is_location_kept=is_kept)
            return run_attempt(task, spec, next_one, Gang(_devices(spec)), recorder, stop)

        trainer = (
            train_fork(attempt, task, spec, fork, parent_task)
            if fork
            else attempt(task, spec, None)[0]
        )
        recorder.result.model = _resulting_model(trainer, recorder.result.best_checkpoint)
    if checkpoints is None:
        recorder.result.checkpoint = recorder.result.best_checkpoint = None
    recorder.print_summary()
    return recorder.result


def _check_tasks(task: object, parent_task: object) -> None:
    if not isinstance(task, Task):
        raise InputError(f"fit takes a Task, not a {type(task).__name__}: write fit(build(), ...).")
    if not isinstance(parent_task, Task | None):
        raise InputError(f"parent_task is a {type(parent_task).__name__}. Give a Task.")


def _resulting_model(trainer: Trainer, best_checkpoint: str | None) -> Any:
    spec, best = trainer.plan.spec, trainer.best_weights
    if spec.early_stopping and best_checkpoint:
        manifest = find_checkpoint(best_checkpoint)[1]
        # A fork may have inherited it from a parent with other frozen weights or another `ema`.
        if manifest.weights_fingerprint:
            check_task(trainer.plan.task, manifest)
        saved = open_weights(best_checkpoint, ema=manifest.job["ema"] is not None)
        best = whole_model(trainer.plan, manifest, saved, trainer.placement.shapes.model)
    layout = trainer.plan.returned_layout
    return layout.assemble(trainer.model(best), init_key(spec.seed), train=False)


def _next_attempt(location: Folder | None) -> Attempt:
    if location is None:
        return Attempt(1, None)
    committed = committed_ids(location, location.names())
    earlier = [*claimed_attempts(location), *(id_.attempt for id_ in committed)]
    number = max(earlier, default=0) + 1
    return Attempt(number, location, reported=max(committed, default=None), is_fit=True)


def _spec(job_keys: dict[str, Any], location: Folder | None) -> JobSpec:
    for key in ("task", "args", "env", "secrets", "files"):
        if job_keys.get(key):
            raise InputError(f"fit runs the task that it is given, here, so it takes no {key!r}.")
    if job_keys.get("sweep"):
        raise InputError("fit trains one job. Put the sweep in a job file for `quadriga run`.")
    if job_keys.get("tensorboard") and not location:
        raise InputError("tensorboard needs checkpoints=FOLDER, beside which it writes.")
    return parse_spec(job_keys | {"task": "quadriga.train:fit"})


def _with_schedule_so_far(
    spec: JobSpec, job_keys: dict[str, Any], location: Folder | None, fork: FitFork | None
) -> JobSpec:
    """A resume keeps the schedule's length. A fork keeps its parent's if it has as many steps."""
    length = _schedule_steps_so_far(location, fork.step if fork else 0) if location else None
    if not length and fork and fork.is_as_long_as(spec):
        length = fork.job["optimizer"]["schedule_steps"]
    if not length or "schedule_steps" in (job_keys.get("optimizer") or {}):
        return spec
    return replace(spec, optimizer=replace(spec.optimizer, schedule_steps=length))


def _schedule_steps_so_far(location: Folder, after_step: int) -> int | None:
    for id_ in reversed([id_ for id_ in checkpoint_ids(location) if id_.step > after_step]):
        with contextlib.suppress(OSError, InputError):  # The attempt reports what is wrong.
            return int(read_manifest(location / id_.name).job["optimizer"]["schedule_steps"])
    return None


def _devices(spec: JobSpec) -> list[Any]:
    found: list[Any] = jax.local_devices(backend=spec.resources.platform)
    if not spec.resources.is_sized:
        return found[: most_devices_that_divide(spec, len(found))]
    if len(found) < spec.resources.fewest:
        raise InputError(
            f"The job needs {spec.resources.fewest} devices, and JAX has {len(found)}. For more "
            "CPU devices, call jax.config.update('jax_num_cpu_devices', N) before using JAX."
        )
    return found[: min(spec.resources.most, len(found) - len(found) % spec.parallelism.tensor)]
