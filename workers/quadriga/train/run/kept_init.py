"""Spares a sweep's later trials the built-in model's `init`, which is many small programs."""

from collections.abc import Collection

import jax
import numpy as np

from quadriga.train.analysis.fingerprint import fingerprint
from quadriga.train.core.task import Task
from quadriga.train.planning.init import InitialModel, computed_model, traced_model, with_values
from quadriga.train.step.program_cache import ProgramCache

MAX_KEPT_BYTES = 16 * 2**20
"""A larger model's `init` is a small part of its start."""


def kept_or_computed_model(
    programs: ProgramCache,
    task: Task,
    seed: int,
    saved_names: Collection[str] | None = None,
    *,
    on_host: bool = False,
) -> InitialModel:
    """Only for a built-in task, whose `init` depends on only its settings and the seed."""
    made_of = fingerprint(task.metadata["lm"], seed, set(saved_names or ()))
    kept = programs.kept_value("init", made_of)
    if kept and not on_host and (traced := traced_model(task, seed, saved_names)):
        return with_values(traced.layout, {name: jax.device_put(x) for name, x in kept.items()})
    initial = computed_model(task, seed, saved_names, on_host=on_host)
    if sum(leaf.nbytes for leaf in initial.leaves.values()) <= MAX_KEPT_BYTES:
        programs.keep_value("init", made_of, {n: np.asarray(x) for n, x in initial.leaves.items()})
    return initial
