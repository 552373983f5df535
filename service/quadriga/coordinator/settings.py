"""Checks a coordinator's command-line options, and holds the result."""

import re
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL

from quadriga.coordinator.access.tokens import FIRST_TOKENS_FILE, Token, read_first_tokens
from quadriga.coordinator.policy import Policy
from quadriga.coordinator.store.engine import database_url, is_sqlite
from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import CA_FILE, credentials_folder, read_ca
from quadriga.wire.security.server_certificate import ServerCertificate, load_server_certificate
from quadriga.wire.transport.channels import is_loopback, split_address

MIN_WORKER_TIMEOUT_SECONDS = 0.5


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

    @property
    def sqlite_file(self) -> Path | None:
        return Path(str(self.database.database)) if is_sqlite(self.database) else None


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
    policy: Policy | None = None,
) -> Settings:
    """Checks the options, and loads the credentials that they name. Raises InputError."""
    if not MIN_WORKER_TIMEOUT_SECONDS <= worker_timeout_seconds < float("inf"):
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
        is_private=not may_leave_loopback,
        database=database_url(database, home),
        checkpoint_root=_checkpoint_root(checkpoints or str(home / "checkpoints")),
        worker_timeout_seconds=worker_timeout_seconds,
        policy=policy or Policy(),
    )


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
