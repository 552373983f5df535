"""Refuses jobs that their users' grants do not cover, and checks the requests to change grants."""

import re
import reprlib
from collections.abc import Sequence

from quadriga.coordinator.access.authorizer import ForbiddenError
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.model.accounts import Grant
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import access_service_pb2 as pb
from quadriga.v1 import spec_pb2
from quadriga.wire.errors import InputError
from quadriga.wire.security.tokens import Role

MAX_SECRETS = 256
MAX_SECRET_NAME_LENGTH = 256


def check_granted(cluster: Cluster, user: str, spec: spec_pb2.JobSpec) -> None:
    """Raises ForbiddenError unless the caller may queue a job with this spec for `user`."""
    accounts = cluster.accounts
    if current_caller().role is Role.ADMIN or not user:
        missing = accounts.ungranted(user, spec.priority, spec.secrets)
    else:  # Its token decides, even if an admin has one with the same name.
        missing = accounts.grant_of(user).lacks(spec.priority, spec.secrets)
    if missing:
        raise ForbiddenError(
            f"The job needs a grant that {user} lacks. Ask an admin to run: {missing.command(user)}"
        )


def added(grant: Grant, request: pb.AddGrantRequest) -> Grant:
    has_priority = request.HasField("priority")
    if not has_priority and not request.secrets:
        raise InputError("Nothing to grant. Give --priority N, --secret NAME or both.")
    if has_priority and not 0 < request.priority < 2**31:
        raise InputError(
            f"--priority is {request.priority}. Give 1 to {2**31 - 1}: 0 and below need no grant."
        )
    _check_names(request.secrets)
    secrets = sorted({*grant.secrets, *request.secrets})
    if len(secrets) > MAX_SECRETS:
        raise InputError(f"That makes {len(secrets)} secrets, and a user may have {MAX_SECRETS}.")
    return Grant(request.priority if has_priority else grant.priority, secrets)


def revoked(grant: Grant, request: pb.RevokeGrantRequest) -> Grant:
    if not request.priority and not request.secrets:
        return Grant()
    _check_names(request.secrets)
    secrets = [name for name in grant.secrets if name not in request.secrets]
    return Grant(0 if request.priority else grant.priority, secrets)


def message(user: str, grant: Grant) -> pb.Grant:
    return pb.Grant(user=user, priority=grant.priority, secrets=grant.secrets)


def _check_names(secrets: Sequence[str]) -> None:
    for name in secrets:
        if len(name) > MAX_SECRET_NAME_LENGTH or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            # Only what precedes "=" is shown, since the rest may be the secret itself.
            raise InputError(
                f"--secret {reprlib.repr(name.partition('=')[0])} needs the name of one "
                "environment variable, without a value. Repeat the option for several."
            )
