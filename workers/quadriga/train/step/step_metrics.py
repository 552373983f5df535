"""A step's measurements as one vector, so that they reach the host in one transfer."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Signal(enum.StrEnum):
    """Readings for the loop and not for the history. The NUL keeps them apart from aux."""

    LOSS_SPIKE = "\0loss_spike"
    GRADIENT_SPIKE = "\0gradient_spike"
    NON_FINITE_IN_A_ROW = "\0non_finite_in_a_row"
    STOP = "\0stop"
    SAVE = "\0save"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedMetrics:
    values: jax.Array
    names: tuple[str, ...] = field(metadata={"static": True})

    @staticmethod
    def of(scalars: Mapping[str, Any]) -> "PackedMetrics":
        return PackedMetrics(jnp.stack([jnp.float32(v) for v in scalars.values()]), tuple(scalars))

    def __add__(self, other: "PackedMetrics") -> "PackedMetrics":
        values = jnp.concatenate([self.values, other.values], dtype=jnp.float32)
        return PackedMetrics(values, self.names + other.names)

    def fetch(self) -> dict[str, float]:
        """Waits for the step."""
        return self.fetch_steps(1)[0]

    def fetch_steps(self, count: int) -> list[dict[str, float]]:
        rows = np.atleast_2d(self.values)[:count].tolist()
        return [dict(zip(self.names, row, strict=True)) for row in rows]
