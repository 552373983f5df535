"""The kinds of data that a task may give. To add one, add a module here with a `Source` in it."""

import dataclasses
import importlib
import inspect
import itertools
import pkgutil
from typing import Any

from quadriga.train.core.errors import TaskError
from quadriga.train.core.mixture import Mixture, sources_read
from quadriga.train.core.precomputed import Precomputed
from quadriga.train.core.task import Task
from quadriga.train.data.fields import Fields
from quadriga.train.data.sources.base import Source
from quadriga.train.data.streams import kinds


def open_source(task: Task, label: str) -> Source:
    """Opens the task's data. The task's loss decides which of its fields are read."""
    data = task.data_at(label)
    _refuse_shared_streams(task)
    if _mixes_precomputed(data):
        raise TaskError(
            f"{task.defined_at}: {label} combines Precomputed with a Mixture, which is not "
            "supported. Join the examples into one data set."
        )
    if isinstance(data, Precomputed):
        data = dataclasses.replace(data, data=_open(task, label, data.data))
    if isinstance(data, Mixture):
        if label != "train_data":
            raise TaskError(
                f"{task.defined_at}: {label} is a Mixture, which is for training. Evaluate each "
                "source by itself, with eval_sets={name: data, ...}."
            )
        opened = {
            name: _open(task, f"{label}[{name!r}]", data.sources[name]) for name in data.shares
        }
        data = Mixture({**data.sources, **opened}, data.weights)
    return _open(task, label, data)


def _open(task: Task, label: str, data: Any) -> Source:
    kind = next((kind for kind in _kinds() if kind.matches(data)), None)
    if kind is None:
        raise TaskError(
            f"{task.defined_at}: {label} is a {type(data).__name__}, which has no examples to "
            "read. Pass a dict of arrays, a data set with __len__ and __getitem__, a stream or a "
            "function."
        )
    source = kind(
        data,
        Fields(f"{kind.defined_at(data) or task.defined_at}: {label}", task.loss, task.lengths),
    )
    source.label = label
    if source.size == 0:
        raise TaskError(f"{task.defined_at}: {label} has no examples.")
    return source


def _mixes_precomputed(data: Any) -> bool:
    if isinstance(data, Mixture):
        return any(isinstance(source, Precomputed) for source in data.sources.values())
    return isinstance(data, Precomputed) and isinstance(data.data, Mixture)


def _refuse_shared_streams(task: Task) -> None:
    everything = [*sources_read(task.train_data), *task.all_eval_sets.values()]
    for data, other in itertools.combinations(everything, 2):
        if data is other and kinds.keeps_its_place(data) and kinds.is_stream(data):
            raise TaskError(
                f"{task.defined_at}: one {type(data).__name__} is given twice, but a stream keeps "
                "one place. Make an object of its own for each use."
            )


def _kinds() -> list[type[Source]]:
    """Finds every concrete `Source` in this package's modules, highest precedence first."""
    names = [module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
    members = (vars(importlib.import_module(name)).values() for name in names)
    classes = filter(inspect.isclass, itertools.chain.from_iterable(members))
    found = [kind for kind in classes if issubclass(kind, Source) and not inspect.isabstract(kind)]
    return sorted(found, key=lambda kind: -kind.precedence)
