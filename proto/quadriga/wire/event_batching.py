"""Which of a trainer's events cannot wait. The agent and the coordinator must agree on it."""

from quadriga.v1.trainer_pb2 import TrainerEvent

REQUEST_BUDGET_BYTES = 2**20
"""The most that an agent sends in one call. A call that comes near it has a backlog behind it."""

_ROUTINE = ("progress", "log", "saved", "job_event", "files_read")


def is_urgent(event: TrainerEvent) -> bool:
    return event.WhichOneof("kind") not in _ROUTINE
