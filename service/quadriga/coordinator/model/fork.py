"""What a fork keeps of its parent: enough to replay any of its steps once the parent is gone."""

from typing import Any

from quadriga.coordinator.model.record import Record
from quadriga.wire.inheritance import Inheritance


class Software(Record):
    """What the steps after `after_step` ran on. Trainers of version 0.1.0 did not say."""

    after_step: int
    versions: dict[str, str] = {}
    device_kind: str = ""


class Leg(Record):
    """Consecutive steps that ran with one bundle, one spec and one number of devices."""

    # It covers the steps after the first of these, up to the second.
    after_step: int
    last_step: int
    # The set fields of its JobSpec message.
    spec: dict[str, Any]
    bundle_digest: str
    # Its loss calls collectives, so each device has one microbatch however many there are.
    has_collectives: bool = False
    # Oldest first. A replay cannot choose these, so a change in them does not end the leg.
    software: list[Software] = []


class Fork(Record, kw_only=True):
    parent_id: str
    step: int
    # How the steps up to `step` were made, oldest first. A fork of a fork has those of both.
    legs: list[Leg]
    # What the parent measured at `step`, which a replay should measure again.
    recorded: dict[str, float]
    # The step of the newest checkpoint in the fork's folder. Only a trainer knows for certain.
    saved_step: int = 0
    # The leg that the job runs now or next, fitted to the cluster. None if it runs its own code.
    replay: Leg | None = None
    # Set if the coordinator could not copy the parent's checkpoint, so that a trainer has to.
    inheritance: Inheritance | None = None
    # These two decide whether its user is asked before its code runs on their own machine.
    has_others_code: bool = False
    root_create_time: float = 0.0

    @property
    def sources(self) -> list[str]:
        """Other jobs' checkpoints that it may need, until it has one of its own."""
        first_weights = [leg.spec.get("init_from", "") for leg in self.legs[:1]]
        return [*first_weights, *([self.inheritance.location] if self.inheritance else [])]
