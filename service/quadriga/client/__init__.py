"""The Python client. docs/researcher/client.md shows how to use it."""

from quadriga.client.client import Client
from quadriga.client.errors import (
    AccessError,
    CoordinatorError,
    NotFoundError,
    StateError,
    UnreachableError,
)
from quadriga.client.job import Job
from quadriga.client.media import Media
from quadriga.client.records import (
    Attempt,
    Event,
    ForkOrigin,
    GrantStatus,
    JobStatus,
    LogLine,
    LostSteps,
    TokenStatus,
    Trial,
    WorkerStatus,
)
from quadriga.client.sweep import Sweep
from quadriga.client.sweep_records import SweepStatus, SweepSummary
from quadriga.wire.errors import InputError

__all__ = [
    "AccessError",
    "Attempt",
    "Client",
    "CoordinatorError",
    "Event",
    "ForkOrigin",
    "GrantStatus",
    "InputError",
    "Job",
    "JobStatus",
    "LogLine",
    "LostSteps",
    "Media",
    "NotFoundError",
    "StateError",
    "Sweep",
    "SweepStatus",
    "SweepSummary",
    "TokenStatus",
    "Trial",
    "UnreachableError",
    "WorkerStatus",
]
