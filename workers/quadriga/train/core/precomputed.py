"""Data with a field that the trainer computes once, with the weights that a job started from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Precomputed:
    """Arrays or a data set whose `field` holds what the loss collects at the first weights.

    The loss takes `field`, and returns a `Collect` of that name in its aux. Before training, the
    trainer evaluates the examples that the job will take, and keeps the results beside its
    checkpoints. The values that `data` itself has in the field give only their shape and type.

    `fingerprint` is a text that changes when the data does, or what is computed from it.
    """

    data: Any
    field: str
    fingerprint: str
