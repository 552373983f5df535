"""Who is calling, and whether they may. docs/operator/security.md has the whole picture."""

from quadriga.coordinator.access.gate import (
    Caller,
    DeniedError,
    ForbiddenError,
    Gate,
    UnauthenticatedError,
    UnknownTokenError,
)
from quadriga.wire.security.tokens import Role

__all__ = [
    "Caller",
    "DeniedError",
    "ForbiddenError",
    "Gate",
    "Role",
    "UnauthenticatedError",
    "UnknownTokenError",
]
