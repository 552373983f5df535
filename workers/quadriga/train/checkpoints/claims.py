"""Each attempt claims its job's folder. That fences off earlier ones, and marks the disk."""

import secrets
from dataclasses import dataclass, field

from quadriga.wire.storage import Folder

CLAIMS = "attempts"


class StaleAttemptError(RuntimeError):
    """A newer attempt of the job has begun."""


class StorageAwayError(OSError):
    """The path leads to nothing, or to another disk than it did."""

    def __init__(self, root: Folder) -> None:
        super().__init__(
            f"{root.url} no longer holds what this attempt wrote there. Is it still mounted?"
        )


@dataclass(frozen=True)
class Claim:
    root: Folder
    attempt: int
    nonce: int = field(default_factory=lambda: secrets.randbits(31))
    """Tells this claim from one of the same number on another disk at the same path."""

    def make(self) -> None:
        for name in (self._name, str(self.attempt)):
            (self.root / CLAIMS).write(name, b"")  # Empty, so that a full disk takes them.
        self.check()

    def check(self) -> None:
        """Raises unless this is the newest attempt, and the storage that it claimed is there."""
        names = (self.root / CLAIMS).names()
        newest = max(_attempts(names), default=0)
        if newest > self.attempt:
            raise StaleAttemptError(f"Attempt {newest} has taken over from attempt {self.attempt}.")
        if self._name not in names:
            raise StorageAwayError(self.root)

    def is_visible(self) -> bool:
        return self._name in (self.root / CLAIMS).names()

    @property
    def _name(self) -> str:
        return f"{self.attempt}.{self.nonce:08x}"


def claimed_attempts(root: Folder) -> list[int]:
    return _attempts((root / CLAIMS).names())


def _attempts(names: list[str]) -> list[int]:
    return [int(name) for name in names if name.isdecimal()]
