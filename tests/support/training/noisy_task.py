"""A job's task.py whose data set is slow, draws at random and shares a file handle."""

import os
import time
from pathlib import Path

import numpy as np

from quadriga.train import Task


class Noisy:
    def __init__(self, seconds):
        self.file, self.seconds, self.trainer = Path(__file__).open("rb"), seconds, os.getpid()  # noqa: SIM115

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(self.seconds)
        if os.getpid() != self.trainer:
            os.write(1, b"in a reader\n")
        return {"x": self.file.read(1)[0] + np.random.rand()}


def build(seconds):
    return Task(
        init=lambda rng: {"w": 1.0},
        loss=lambda model, x: (model["w"] ** 2, {"x": x}),
        train_data=Noisy(seconds),
        read_threads=2,
    )
