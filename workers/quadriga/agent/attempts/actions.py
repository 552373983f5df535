"""Decides what to do so that the trainers on this host match the assignments. No I/O."""

import enum
from collections.abc import Container, Mapping
from typing import NamedTuple

from quadriga.v1.trainer_pb2 import Assignment


class AttemptKey(NamedTuple):
    """Identifies an attempt, and with it one trainer on this worker."""

    job_id: str
    attempt: int

    def __str__(self) -> str:
        return f"attempt {self.attempt} of job {self.job_id}"


class Stage(enum.Enum):
    WAITING = "waiting"  # It waits for its devices or for its gang's address.
    RUNNING = "running"
    STOPPING = "stopping"
    DYING = "dying"
    GONE = "gone"


class Action(enum.Enum):
    ADMIT = enum.auto()  # Fetch its bundle, and choose its gang's address.
    START = enum.auto()
    STOP = enum.auto()
    KILL = enum.auto()


class AttemptState(NamedTuple):
    """The stage and the devices of an attempt that the agent has admitted."""

    stage: Stage
    devices: frozenset[int]


def next_actions(
    assignments: Mapping[AttemptKey, Assignment],
    states: Mapping[AttemptKey, AttemptState],
    finished: Container[AttemptKey],
    *,
    draining: bool,
) -> dict[AttemptKey, Action]:
    """Returns the next action for each attempt that needs one. Applying them may allow more."""
    new = [key for key in assignments if key not in states and key not in finished]
    actions = dict.fromkeys(new, Action.ADMIT)
    busy = set(busy_devices(states))
    for key, (stage, devices) in states.items():
        assignment = assignments.get(key)
        if stage in (Stage.DYING, Stage.GONE):
            continue
        if assignment is None:
            actions[key] = Action.KILL
        elif assignment.stop or draining:
            if stage != Stage.STOPPING:
                actions[key] = Action.STOP
        elif stage == Stage.WAITING and _knows_its_gang(assignment) and busy.isdisjoint(devices):
            actions[key] = Action.START
            busy |= devices
    return actions


def busy_devices(states: Mapping[AttemptKey, AttemptState]) -> dict[int, str]:
    """Maps each busy device to the id of the job that holds it."""
    holding = (Stage.RUNNING, Stage.STOPPING, Stage.DYING)
    return {
        device: key.job_id
        for key, (stage, devices) in states.items()
        if stage in holding
        for device in devices
    }


def _knows_its_gang(assignment: Assignment) -> bool:
    return assignment.rank == 0 or bool(assignment.rendezvous_address)
