"""What the client raises. Each message is one line for a person."""

from quadriga.wire.errors import InputError


class NotFoundError(InputError):
    """No job or worker has that id."""


class StateError(InputError):
    """The request does not fit the present state, such as resuming a job that still runs."""


class AccessError(InputError):
    """The token is missing, unknown or revoked, or its holder may not do this."""


class CoordinatorError(RuntimeError):
    """The coordinator could not carry out a request that may well be right."""


class UnreachableError(CoordinatorError, ConnectionError):
    """No coordinator is serving at any of the addresses."""


class UnsupportedError(CoordinatorError):
    """The coordinator is of a version that does not know the request."""
