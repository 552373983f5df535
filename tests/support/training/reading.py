"""Reads a task's data as a trainer would, with no model to compile."""

import functools

import numpy as np

from quadriga.train import Task
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import open_source


def loader_of(data, loss=lambda model, batch: 0, *, size=4, cuts=1, seed=0, train=True):
    """For batches of `size` examples in `cuts` microbatches."""
    source = open_source(Task(lambda rng: 0, loss, data), "train_data")
    if not train:
        source.size = source.size or size
    return DataLoader(source, seed, Microbatching(size // cuts, cuts, 1), train)


def batch_at(loader, step):
    parts = [
        loader.microbatch(step, index, None) for index in range(loader.microbatching.microbatches)
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def batches_ahead(loader, steps, workers=8):
    return loader.ahead(functools.partial(batch_at, loader), steps, workers)


class Examples:
    """A data set whose __getitem__ is `example`."""

    def __init__(self, example, size=8):
        self.example, self.size = example, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.example(index)


class Subset(Examples):
    """With a batched read that is a plain loop, as PyTorch's Subset has."""

    def __getitems__(self, indices):
        return [self[index] for index in indices]
