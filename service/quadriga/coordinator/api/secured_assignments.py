"""Adds to an assignment what a secured worker needs to keep its trainer apart from the rest."""

import hmac

from quadriga.coordinator.settings import Settings
from quadriga.v1.trainer_pb2 import Assignment


def private_paths(settings: Settings) -> list[str]:
    """A worker may run on this host or mount its disks, so it has to know what to hide."""
    if not settings.security:
        return []
    paths = [settings.security.certificate.folder, settings.home]
    if database := settings.sqlite_file:
        paths += [database.with_name(database.name + suffix) for suffix in ("", "-wal", "-shm")]
    return [str(path.resolve()) for path in paths if path]


def complete(assignment: Assignment, key: bytes, paths: list[str]) -> None:
    """The gang's secret is derived, so a standby with the same key hands out the same one."""
    assignment.private_paths.extend(paths)
    attempt = f"gang {assignment.job_id} {assignment.attempt}"
    assignment.gang_secret = hmac.digest(key, attempt.encode(), "sha256")
