"""Experiment trackers. Each module of this package is one, and is found by being here.

A module defines `open_tracker(run: TrackedRun) -> Observer | None`, which returns None for a job
that does not ask for it. Every job imports every module, so each imports its library late.
"""

import importlib
import pkgutil
from dataclasses import dataclass

from quadriga.train.core.storage import Folder
from quadriga.train.reporting.observer import Observer
from quadriga.wire.jobs.spec import JobSpec


@dataclass(frozen=True)
class TrackedRun:
    spec: JobSpec
    attempt: int
    folder: Folder | None
    """The job's checkpoint folder, if it has one."""
    history_step: int
    """The attempt's history begins after this step. What earlier ones sent past it is void."""


def open_trackers(run: TrackedRun) -> list[Observer]:
    names = [module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return [found for name in names if (found := importlib.import_module(name).open_tracker(run))]
