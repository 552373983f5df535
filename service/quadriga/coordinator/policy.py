"""What an operator allows each user, and how long ended jobs keep their data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from quadriga.coordinator.scheduler.quotas import Quotas
from quadriga.wire.errors import InputError

DAY_SECONDS = 24 * 3600
DEFAULT_MAX_QUEUED_JOBS = 20_000


@dataclass(frozen=True)
class Policy:
    quotas: Quotas = field(default_factory=Quotas)
    # The limit applies to each user separately.
    max_queued_jobs: int = DEFAULT_MAX_QUEUED_JOBS
    # None keeps everything.
    retention_seconds: float | None = None


def parse_policy(
    *, quotas: Sequence[str], max_queued_jobs: int | None, retention_days: float | None
) -> Policy:
    """Checks --quota, --max-queued and --retention-days. Raises InputError."""
    if max_queued_jobs is None:
        max_queued_jobs = DEFAULT_MAX_QUEUED_JOBS
    if max_queued_jobs < 1:
        raise InputError(f"--max-queued is {max_queued_jobs}. Give 1 or more.")
    if retention_days is not None and not 0 < retention_days < math.inf:
        raise InputError(
            f"--retention-days is {retention_days:g}. Give more than 0, or leave it out to keep "
            "everything."
        )
    retention_seconds = None if retention_days is None else retention_days * DAY_SECONDS
    return Policy(_parse_quotas(quotas), max_queued_jobs, retention_seconds)


def _parse_quotas(texts: Sequence[str]) -> Quotas:
    by_user: dict[str, int] = {}
    for text in filter(str.strip, ",".join(texts).split(",")):
        user, equals, devices = (part.strip() for part in text.rpartition("="))
        if not devices.isdecimal() or len(devices) > 9 or (equals and not user):
            raise InputError(
                f"--quota is {text!r}. Use USER=DEVICES, as in ada=16, or a number for everyone "
                "who is not named."
            )
        if user in by_user:
            raise InputError(f"--quota is given twice for {user or 'everyone'}. Keep one.")
        by_user[user] = int(devices)
    default = by_user.pop("", None)
    return Quotas(by_user, default)
