"""Tokens, and the roles that they carry. docs/operator/security.md says what each role may do."""

import hashlib
import re
import reprlib
import secrets
from enum import StrEnum

from quadriga.wire.errors import InputError, suggest

_MAX_NAME_LENGTH = 64


class Role(StrEnum):
    VIEWER = "viewer"
    USER = "user"
    ADMIN = "admin"
    WORKER = "worker"

    def includes(self, other: str) -> bool:
        """An admin includes a user, and a user a viewer. The worker's role is separate."""
        return other == self or other in _BELOW.get(self, ())


_BELOW = {Role.USER: (Role.VIEWER,), Role.ADMIN: (Role.USER, Role.VIEWER)}


def new_token() -> str:
    # The prefix lets secret scanners find one, and keeps it from looking like a flag.
    return f"qdg_{secrets.token_urlsafe(32)}"


def has_token_shape(text: str) -> bool:
    """Whether it can travel in an `Authorization: Bearer` header."""
    return bool(re.fullmatch(r"[\w.~+/=-]{1,256}", text, re.ASCII))


def token_hash(token: str) -> str:
    """Returns what a coordinator stores of a token. 256 random bits need no salt or slow hash."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def parse_role(text: str) -> Role:
    """Raises InputError."""
    try:
        return Role(text.lower())
    except ValueError:
        advice = suggest(text, [role.value for role in Role])
        raise InputError(f"{reprlib.repr(text)} is no role. {advice}") from None


def check_holder(name: str) -> str:
    """Checks and returns the name of a token's holder. Raises InputError."""
    if len(name) > _MAX_NAME_LENGTH or not re.fullmatch(r"\w[\w.@+-]*", name):
        raise InputError(
            f"A token's name cannot be {reprlib.repr(name)}. Use up to {_MAX_NAME_LENGTH} "
            "letters, digits and . @ + - _, starting with a letter or a digit."
        )
    return name
