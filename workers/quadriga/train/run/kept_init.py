"""Spares a sweep's later trials the built-in model's `init`, which is many small programs."""

from collections.abc import Collection

import jax
import numpy as np

from quadriga.train.analysis.fingerprint import fingerprint
from quadriga.train.core.task import Task
from quadriga.train.planning.init import InitialModel, computed_model, with_values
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
    if not on_host and (kept := programs.kept_value("init", made_of)):
        layout, leaves = kept
        return with_values(layout, {name: jax.device_put(x) for name, x in leaves.items()})
    initial = computed_model(task, seed, saved_names, on_host=on_host)
    if sum(leaf.nbytes for leaf in initial.leaves.values()) <= MAX_KEPT_BYTES:
        leaves = {name: np.asarray(x) for name, x in initial.leaves.items()}
        programs.keep_value("init", made_of, (initial.layout, leaves))
    return initial
