"""Checks a coordinator's command-line options, and holds the result."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import URL

from quadriga.coordinator.access.tokens import FIRST_TOKENS_FILE, Token, read_first_tokens
from quadriga.coordinator.model.accounts import DEFAULT_HALF_LIFE_SECONDS
from quadriga.coordinator.scheduler.plan import Quotas
from quadriga.coordinator.store.engine import database_url, sqlite_file
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CA_FILE, credentials_folder, read_ca
from quadriga.wire.security.server_certificate import ServerCertificate, load_server_certificate
from quadriga.wire.transport.channels import is_loopback, split_address

MIN_WORKER_TIMEOUT_SECONDS = 0.5
DAY_SECONDS = 24 * 3600
DEFAULT_MAX_QUEUED_JOBS = 20_000


@dataclass(frozen=True)
class Policy:
    """What an operator allows each user, and how long ended jobs keep their data."""

    quotas: Quotas = field(default_factory=Quotas)
    # The limit applies to each user separately.
    max_queued_jobs: int = DEFAULT_MAX_QUEUED_JOBS
    # None keeps everything.
    retention_seconds: float | None = None
    # The time in which a user's past device-seconds lose half their weight.
    half_life_seconds: float = DEFAULT_HALF_LIFE_SECONDS


@dataclass(frozen=True)
class Security:
    certificate: ServerCertificate
    ca: str
    first_tokens: list[Token]


@dataclass(frozen=True)
class Settings:
    listen: tuple[str, int]
    http: tuple[str, int]
    database: URL
    checkpoint_root: str
    # None means no TLS and no tokens, so whoever is served may do everything.
    security: Security | None
    # With neither credentials nor --insecure, it serves only the user who started it.
    is_private: bool
    worker_timeout_seconds: float
    policy: Policy
    # It is secured for one run under Slurm: its tokens are all the owner's, and end with it.
    is_personal: bool = False

    @property
    def has_one_user(self) -> bool:
        return self.is_private or self.is_personal

    @property
    def sqlite_file(self) -> Path | None:
        return sqlite_file(self.database)

    @property
    def home(self) -> Path | None:
        """The home that holds the database, or None if that is not part of one."""
        file = self.sqlite_file
        return file.parent if file and file.name == "quadriga.db" else None


def parse_settings(
    *,
    listen: str,
    http: str,
    home: Path,
    database: str | None,
    checkpoints: str | None,
    worker_timeout_seconds: float,
    insecure: bool,
    credentials: Path | None = None,
    personal: bool = False,
    policy: Policy | None = None,
) -> Settings:
    """Checks the options, and loads the credentials that they name. Raises InputError."""
    if not MIN_WORKER_TIMEOUT_SECONDS <= worker_timeout_seconds < math.inf:
        raise InputError(
            f"--worker-timeout is {worker_timeout_seconds}. "
            f"Give {MIN_WORKER_TIMEOUT_SECONDS} seconds or more."
        )
    if insecure and credentials:
        raise InputError(
            "--insecure and --credentials (or QUADRIGA_CREDENTIALS) contradict each other. "
            "Give one of them."
        )
    may_leave_loopback = insecure or bool(credentials)
    return Settings(
        listen=_address("--listen", listen, may_leave_loopback),
        http=_address("--http", http, may_leave_loopback),
        security=_security(credentials_folder(credentials)) if credentials else None,
        is_personal=personal and bool(credentials),
        is_private=not may_leave_loopback,
        database=database_url(database, home),
        checkpoint_root=_checkpoint_root(checkpoints or str(home / "checkpoints")),
        worker_timeout_seconds=worker_timeout_seconds,
        policy=policy or Policy(),
    )


def parse_policy(
    *,
    quotas: Sequence[str],
    max_queued_jobs: int | None,
    retention_days: float | None,
    half_life_hours: float = DEFAULT_HALF_LIFE_SECONDS / 3600,
) -> Policy:
    """Checks --quota, --max-queued, --retention-days and --half-life-hours. Raises InputError."""
    if max_queued_jobs is None:
        max_queued_jobs = DEFAULT_MAX_QUEUED_JOBS
    if max_queued_jobs < 1:
        raise InputError(f"--max-queued is {max_queued_jobs}. Give 1 or more.")
    if retention_days is not None and not 0 < retention_days < math.inf:
        raise InputError(
            f"--retention-days is {retention_days:g}. Give more than 0, or leave it out to keep "
            "everything."
        )
    if not 1e-6 <= half_life_hours <= 1e6:
        raise InputError(
            f"--half-life-hours is {half_life_hours:g}. Give 0.000001 to 1,000,000, such as 24."
        )
    retention_seconds = None if retention_days is None else retention_days * DAY_SECONDS
    return Policy(_parse_quotas(quotas), max_queued_jobs, retention_seconds, half_life_hours * 3600)


def clients_reach(http_host: str, grpc_host: str) -> bool:
    """Tells whether `http_host` names this machine for everyone who can call `grpc_host`."""
    if is_loopback(http_host):
        return is_loopback(grpc_host)
    return http_host not in ("0.0.0.0", "::")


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


def _security(folder: Path) -> Security:
    if not (folder / FIRST_TOKENS_FILE).exists():
        raise InputError(
            f"{folder} has no {FIRST_TOKENS_FILE}. Give the folder named coordinator, from "
            "`quadriga secure`."
        )
    return Security(
        load_server_certificate(folder),
        read_ca(folder / CA_FILE),
        read_first_tokens(folder / FIRST_TOKENS_FILE),
    )


def _address(flag: str, text: str, may_leave_loopback: bool) -> tuple[str, int]:
    try:
        host, port = split_address(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if not may_leave_loopback and not is_loopback(host):
        raise InputError(
            f"{flag} {text} is beyond loopback, where anyone could run code on the workers. Pass "
            "--credentials (see `quadriga secure`), or pass --insecure on a network that you trust."
        )
    return host, port


def _checkpoint_root(text: str) -> str:
    if "://" not in text:
        return str(Path(text).expanduser().resolve()).rstrip("/")
    if not re.match(r"(gs|s3)://[^/]", text):
        raise InputError(
            f"--checkpoints is {text!r}. Use a folder, gs://BUCKET/PREFIX or s3://BUCKET/PREFIX."
        )
    return text.rstrip("/")
