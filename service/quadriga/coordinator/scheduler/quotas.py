"""How many devices each user's jobs may hold at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quotas:
    by_user: Mapping[str, int] = field(default_factory=dict)
    # The quota of every user who is not in `by_user`.
    default: int | None = None

    def __bool__(self) -> bool:
        return bool(self.by_user) or self.default is not None

    def of(self, user: str) -> int | None:
        """Returns the user's quota, or None if there is no limit."""
        return self.by_user.get(user, self.default)
