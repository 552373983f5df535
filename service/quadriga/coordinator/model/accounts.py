"""What each user has used of late, and what the operator has granted them."""

import math
from collections.abc import Iterable

from msgspec import field

from quadriga.coordinator.model.record import Record

DEFAULT_HALF_LIFE_SECONDS = 24 * 3600.0


class Usage(Record):
    """Device-seconds as they stood at `time`. They decay from then on."""

    device_seconds: float = 0.0
    time: float = 0.0

    def at(self, now: float, half_life_seconds: float, devices: int = 0) -> float:
        """Returns the device-seconds at `now`, if `devices` have been held since `time`."""
        rate = math.log(2) / half_life_seconds
        exponent = -rate * max(0.0, now - self.time)
        return self.device_seconds * math.exp(exponent) - devices * math.expm1(exponent) / rate


class Grant(Record):
    """The highest priority that a user's jobs may have, and the secrets that they may name."""

    priority: int = 0
    secrets: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.priority or self.secrets)

    def lacks(self, priority: int, secrets: Iterable[str]) -> "Grant":
        """Returns the part of a job's wishes that this does not cover."""
        missing = sorted(set(secrets).difference(self.secrets))
        return Grant(priority if priority > self.priority else 0, missing)

    def command(self, user: str) -> str:
        """Returns the command with which an admin gives this grant."""
        options = [f"--priority {self.priority}"] if self.priority else []
        options += [f"--secret {name}" for name in self.secrets]
        return f"quadriga grants add {user} {' '.join(options)}"

    def __str__(self) -> str:
        parts = [f"priority {self.priority}"] if self.priority else []
        return " and ".join([*parts, *(f"the secret {name}" for name in self.secrets)])


class Account(Record):
    user: str
    usage: Usage = field(default_factory=Usage)
    grant: Grant = field(default_factory=Grant)

    def __post_init__(self) -> None:
        # What the user's running attempts have held since the time of `usage`.
        self.devices = 0


class Accounts:
    def __init__(self, half_life_seconds: float = DEFAULT_HALF_LIFE_SECONDS) -> None:
        self.half_life_seconds = half_life_seconds
        self.by_user: dict[str, Account] = {}
        # The names on admins' tokens. None on a cluster without tokens, where nobody needs grants.
        self.admins: frozenset[str] | None = None

    def open(self, user: str, now: float) -> Account:
        """Returns the user's account, which it creates if need be."""
        if user not in self.by_user:
            self.by_user[user] = Account(user, Usage(time=now))
        return self.by_user[user]

    def usage(self, now: float) -> dict[str, float]:
        """Returns the recent device-seconds by user, with those of running attempts so far."""
        return {user: self.usage_of(user, now) for user in self.by_user}

    def usage_of(self, user: str, now: float) -> float:
        account = self.by_user.get(user)
        return account.usage.at(now, self.half_life_seconds, account.devices) if account else 0.0

    def hold(self, user: str, devices: int, now: float) -> Account:
        """Notes that the user has taken devices, or given them back if negative."""
        account = self.open(user, now)
        account.usage = Usage(self.usage_of(user, now), now)
        account.devices += devices
        return account

    def grant_of(self, user: str) -> Grant:
        return self.by_user[user].grant if user in self.by_user else Grant()

    def ungranted(self, user: str, priority: int, secrets: Iterable[str]) -> Grant:
        """Returns the grant that a job of this user would need, which is empty if none."""
        # A job without a user is from before the cluster was secured, and only admins change it.
        if self.admins is None or not user or user in self.admins:
            return Grant()
        return self.grant_of(user).lacks(priority, secrets)
