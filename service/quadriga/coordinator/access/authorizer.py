"""Checks tokens against a list in memory, so that a database outage locks nobody out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import NamedTuple

from quadriga.coordinator.access.tokens import Token
from quadriga.wire.errors import one_of
from quadriga.wire.security.tokens import Role, new_token, token_hash

_REVOKED = "This token has been revoked. Ask an admin for a new one."


class DeniedError(Exception):
    """A caller was turned away. The message is sent to them, and never holds the token."""


class UnauthenticatedError(DeniedError):
    """The token is missing, unknown or revoked."""


class UnknownTokenError(UnauthenticatedError):
    """The token is not in the list. A standby's list is up to a second old, so it may be wrong."""


class ForbiddenError(DeniedError):
    """The caller is known, and may not do this."""


class Caller(NamedTuple):
    name: str
    role: Role
    # It is None if the coordinator checks no tokens, and in the coordinator's calls to itself.
    token: Token | None = None

    def check_owns(self, job_id: str, job_user: str, kind: str = "Job") -> None:
        """Raises ForbiddenError unless the caller is the job's user or an admin."""
        if self.role is not Role.ADMIN and self.name != job_user:
            owner = f"belongs to {job_user}" if job_user else "was submitted without a token"
            raise ForbiddenError(
                f"{kind} {job_id} {owner}, and you are {self.name}. Ask its user or an admin."
            )


_ANYONE = Caller("", Role.ADMIN)
_ITSELF = Caller("coordinator", Role.WORKER)


class Authorizer:
    """Knows the tokens. `authorize` may run on any thread, the rest only on the event loop."""

    def __init__(self, *, is_open: bool, is_personal: bool = False) -> None:
        self.is_open, self._is_personal = is_open, is_personal
        # The keys are hashes. Threads may read the mapping since it is replaced and never changed.
        self.tokens: Mapping[str, Token] = {}
        # The coordinator calls itself with this token, which is never stored.
        self.own_token = new_token()
        self._own_hash = token_hash(self.own_token)
        self._open_calls: dict[asyncio.Timeout, Token] = {}

    def authorize(self, token: str, *roles: str) -> Caller:
        """Returns the token's holder if their role includes one of `roles`. Raises DeniedError."""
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
        """Replaces the list, and ends the open calls of tokens that are revoked or gone."""
        self.tokens = {token.sha256: token for token in tokens}
        for timeout, token in self._open_calls.items():
            if not self._is_valid(token) and not timeout.expired():
                timeout.reschedule(0)

    def admins(self) -> frozenset[str] | None:
        """Returns the names on valid admin tokens, or None if no tokens are checked."""
        valid = (token for token in self.tokens.values() if not token.is_revoked)
        return None if self.is_open else frozenset(t.name for t in valid if t.role is Role.ADMIN)

    def confirm(self, caller: Caller) -> None:
        """Raises UnauthenticatedError if the caller's token was revoked after the call began."""
        if caller.token and not self._is_valid(caller.token):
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
            # A home's jobs have no user, whether or not the run that made them was secured.
            return Caller("" if self._is_personal else known.name, known.role, known)
        if sha256 == self._own_hash:
            return _ITSELF
        raise UnknownTokenError(
            "The coordinator does not know this token. Check that it is whole and from this "
            "cluster, or ask an admin for a new one."
        )

    def _is_valid(self, token: Token) -> bool:
        return token.sha256 in self.tokens and not self.tokens[token.sha256].is_revoked
