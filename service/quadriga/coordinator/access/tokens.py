"""A token as the coordinator stores it, and the file that holds a cluster's first tokens."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from quadriga.wire.errors import InputError
from quadriga.wire.security.credentials import read_text
from quadriga.wire.security.tokens import Role, check_holder, parse_role

FIRST_TOKENS_FILE = "tokens.json"
_FORMAT_VERSION = 1
_ID_LENGTH = 12


@dataclass(frozen=True)
class Token:
    sha256: str
    name: str
    role: Role
    create_time: float
    revoke_time: float | None = None

    @property
    def id(self) -> str:
        return self.sha256[:_ID_LENGTH]

    @property
    def is_revoked(self) -> bool:
        return self.revoke_time is not None


def parse_token(*, sha256: str, name: str, role: str, create_time: float) -> Token:
    """Raises InputError."""
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        # The value is not shown, since it may be the token itself.
        raise InputError("sha256 is not a token's SHA-256. Give it as 64 lower-case hex digits.")
    return Token(sha256, check_holder(name), parse_role(role), float(create_time))


def read_first_tokens(file: Path) -> list[Token]:
    """Raises InputError."""
    text = read_text(file)
    try:
        document = json.loads(text)
        if (version := document["version"]) != _FORMAT_VERSION:
            raise InputError(f"It has version {version!r}, and this Quadriga knows only 1.")
        return [parse_token(**entry) for entry in document["tokens"]]
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{file} is not as `quadriga secure` wrote it ({type(error).__name__}: {error}). "
            "Copy it again."
        ) from None


def first_tokens_text(tokens: Iterable[Token]) -> str:
    entries = [
        {"name": t.name, "role": t.role, "sha256": t.sha256, "create_time": t.create_time}
        for t in tokens
    ]
    return json.dumps({"version": _FORMAT_VERSION, "tokens": entries}, indent=2) + "\n"
