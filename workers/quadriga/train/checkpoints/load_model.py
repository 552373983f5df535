"""Turns a checkpoint back into the model that its task defines."""

import os
from typing import Any

import jax.numpy as jnp

from quadriga.train.checkpoints.continuity.metadata import check_task, task_to_resume
from quadriga.train.checkpoints.loading import find_checkpoint, open_weights
from quadriga.train.checkpoints.reading import read_whole
from quadriga.train.core.errors import explained
from quadriga.train.core.keys import init_key
from quadriga.train.core.task import Task
from quadriga.train.planning.init import computed_model, traced_model
from quadriga.train.planning.pretrained import fitting_weights, with_left_out
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import BUILT_IN_TASKS


def load_model(checkpoint: str | os.PathLike[str], task: Task, ema: bool | None = None) -> Any:
    """The saved model, as the kind of object that `task.init` returns, in evaluation mode.

    By default it has the weights that the job evaluated: the averaged ones, if it set `ema`.
    """
    if not isinstance(task, Task):
        raise InputError(
            f"load_model takes a Task, not a {type(task).__name__}: write "
            "load_model(checkpoint, build())."
        )
    folder, manifest = find_checkpoint(checkpoint)
    weights = open_weights(folder.url, manifest.job["ema"] is not None if ema is None else ema)
    task, seed = task_to_resume(task, manifest), manifest.job["seed"]
    check_task(task, manifest)
    # Tracing is quicker, but would spoil any array that a user's init keeps in a cache.
    is_traceable = task.weights or manifest.job["task"] in BUILT_IN_TASKS
    with explained():
        traced = traced_model(task, seed, manifest.array_names) if is_traceable else None
        layout, leaves, *_ = traced or computed_model(task, seed, manifest.array_names)
    left_out = manifest.left_out(leaves)
    weights = with_left_out(task, layout, weights, left_out, leaves)
    for name, array in fitting_weights(layout, weights, leaves, folder.url).items():
        stays_narrow = task.weights_dtype and name in left_out and array.dtype == task.weights_dtype
        dtype = array.dtype if stays_narrow else layout.dtypes[name]
        leaves[name] = jnp.asarray(read_whole(array), dtype)
    return layout.assemble(leaves, init_key(seed), train=False)
