"""Turns a token into a caller, from memory alone, so that a database outage locks nobody out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import NamedTuple

from quadriga.coordinator.access.tokens import Token
from quadriga.wire.errors import one_of
from quadriga.wire.security.tokens import Role, new_token, token_hash

_REVOKED = "This token has been revoked. Ask an admin for a new one."


class DeniedError(Exception):
    """Its message is for the caller, and never holds the token."""


class UnauthenticatedError(DeniedError):
    """The token is missing, unknown or revoked."""


class UnknownTokenError(UnauthenticatedError):
    """Only the leader can be sure of this: a standby's list is up to a second old."""


class ForbiddenError(DeniedError):
    """The caller is known, and may not do this."""


class Caller(NamedTuple):
    name: str
    role: Role
    # None where no tokens are checked, and for the coordinator's calls to itself.
    token: Token | None = None

    def check_owns(self, job_id: str, job_user: str) -> None:
        """Raises ForbiddenError."""
        if self.role is not Role.ADMIN and self.name != job_user:
            owner = f"belongs to {job_user}" if job_user else "was submitted without a token"
            raise ForbiddenError(
                f"Job {job_id} {owner}, and you are {self.name}. Ask its user or an admin."
            )


_ANYONE = Caller("", Role.ADMIN)
_ITSELF = Caller("coordinator", Role.WORKER)


class Authorizer:
    """`admit` may be called on any thread, and the rest only on the event loop."""

    def __init__(self, *, is_open: bool) -> None:
        self.is_open = is_open
        # By hash. Replaced whole and never changed, which is what makes threads safe.
        self.tokens: Mapping[str, Token] = {}
        # For the coordinator's calls to itself. It dies with the process.
        self.own_token = new_token()
        self._own_hash = token_hash(self.own_token)
        self._open_calls: dict[asyncio.Timeout, Token] = {}

    def authorize(self, token: str, *roles: str) -> Caller:
        """The token's holder, whose role must include one of `roles`. Raises DeniedError."""
        if self.is_open:
            return _ANYONE
        caller = self._identify(token)
        if not any(caller.role.includes(role) for role in roles):
            enough = [own for own in Role if any(own.includes(role) for role in roles)]
            raise ForbiddenError(
                f"The token of {caller.name} has the role {caller.role}, and this needs the role "
                f"{one_of(enough)}."
            )
        return caller

    def load(self, tokens: Iterable[Token]) -> None:
        """Replaces the list, and ends the calls of tokens that are no longer good."""
        self.tokens = {token.sha256: token for token in tokens}
        for timeout, token in self._open_calls.items():
            if not self._is_good(token) and not timeout.expired():
                timeout.reschedule(0)

    def confirm(self, caller: Caller) -> None:
        """Raises UnauthenticatedError if its token has been revoked since it was admitted."""
        if caller.token and not self._is_good(caller.token):
            raise UnauthenticatedError(_REVOKED)

    @contextlib.asynccontextmanager
    async def until_revoked(self, caller: Caller) -> AsyncIterator[None]:
        """Interrupts its body with UnauthenticatedError when the caller's token is revoked."""
        if not caller.token:
            yield
            return
        self.confirm(caller)
        try:
            async with asyncio.timeout(None) as timeout:
                self._open_calls[timeout] = caller.token
                try:
                    yield
                finally:
                    del self._open_calls[timeout]
        except TimeoutError:
            if timeout.expired():
                raise UnauthenticatedError(_REVOKED) from None
            raise

    def _identify(self, token: str) -> Caller:
        if not token:
            raise UnauthenticatedError(
                "This needs a token. Pass --credentials or --token, or send the header "
                "`Authorization: Bearer TOKEN`."
            )
        sha256 = token_hash(token)
        if known := self.tokens.get(sha256):
            if known.is_revoked:
                raise UnauthenticatedError(_REVOKED)
            return Caller(known.name, known.role, known)
        if sha256 == self._own_hash:
            return _ITSELF
        raise UnknownTokenError(
            "The coordinator does not know this token. Check that it is whole and from this "
            "cluster, or ask an admin for a new one."
        )

    def _is_good(self, token: Token) -> bool:
        return token.sha256 in self.tokens and not self.tokens[token.sha256].is_revoked
