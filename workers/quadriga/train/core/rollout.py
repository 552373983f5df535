"""Data that the current model makes, a whole step's at once."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Rollout:
    """Calls `function` once a step for all of a host's examples, with the model on its devices.

    Each example must depend only on its own index and key, since hosts divide a step among them.

    Attributes:
        function: Takes by name `model`, `indices`, `rngs`, `step`, `reseed` and `show`, and
            returns `len(indices)` examples. It only borrows the model, whose arrays the next step
            reuses. `show(name, item)` reports an `Image` or a `Text` of the first examples.
        size: The number of examples, such as prompts. With it, `indices` are shuffled rows.
        blank: One example of the right fields, shapes and types. The job is planned with it.
    """

    function: Callable[..., Any]
    size: int | None = None
    _: KW_ONLY
    blank: Any
