"""Decides which folders on a secured worker are a job's own, and which it must not see."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from quadriga.agent.confinement.request import Request
from quadriga.agent.confinement.support import Support
from quadriga.agent.host.home import USERS
from quadriga.agent.settings import Settings
from quadriga.v1.trainer_pb2 import Assignment, Launch
from quadriga.wire.security.homes import PRIVATE_FOLDER


def owner_folder_name(assignment: Assignment) -> str:
    """A fork of another user's job runs their code, so it shares nothing with its user's jobs."""
    owner = [assignment.user, assignment.job_id if assignment.has_others_code else ""]
    legible = re.sub(r"[^a-z0-9]+", "_", assignment.user.lower())[:32]
    return f"{legible}-{hashlib.sha256(ascii(owner).encode()).hexdigest()[:32]}"


def compile_cache_of(assignment: Assignment, settings: Settings) -> Path:
    if not settings.security:
        return settings.compile_cache
    return settings.compile_cache / USERS / owner_folder_name(assignment)


def confinement_request(
    launch: Launch,
    import_env: Mapping[str, str],
    temporary: str,
    settings: Settings,
    support: Support,
) -> Request:
    """Makes the user's home on this worker if need be. Raises OSError."""
    assignment, location = launch.assignment, launch.assignment.checkpoint_location
    home = settings.home / USERS / owner_folder_name(assignment)
    home.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    home.mkdir(PRIVATE_FOLDER, exist_ok=True)
    # A fork has a history before it has trained.
    has_history = assignment.history_step > 0 and not assignment.HasField("leg")
    return Request(
        abi=support.abi,
        has_own_mounts=support.has_own_mounts,
        has_accelerators=launch.platform != "cpu",
        is_in_gang=assignment.gang_size > 1,
        home=str(home),
        temporary=temporary,
        own=[launch.working_directory, launch.compile_cache],
        checkpoints="" if "://" in location else location,
        has_trained=bool(assignment.checkpoint.path) or has_history,
        hidden=list(map(str, settings.hidden)),
        coordinators_paths=list(assignment.private_paths),
        readable=list(map(str, settings.readable)),
        writable=list(map(str, settings.writable)),
        import_env=dict(import_env),
    )
