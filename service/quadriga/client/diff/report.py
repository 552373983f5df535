"""How two jobs differ, as plain values. Their fields are the keys of `quadriga diff --json`."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from quadriga.client.records import ForkOrigin

Stage: TypeAlias = Literal["start", "forward", "backward", "update", "evaluation"]


@dataclass(frozen=True)
class JobSummary:
    id: str
    name: str
    state: str
    step: int
    steps: int | None
    main_metric: str
    main_value: float | None
    forked_from: ForkOrigin | None
    rolled_back_to: list[int]
    """The steps from which it went on again after it had got further."""


@dataclass(frozen=True)
class Span:
    """A value that holds from a step until the next span's. None is for what is not set."""

    first_step: int
    value: Any


@dataclass(frozen=True)
class Difference:
    key: str
    a: list[Span]
    b: list[Span]


@dataclass(frozen=True)
class FileChange:
    path: str
    change: Literal["added", "removed", "changed"]
    was_read: bool
    """False only if neither task can have noticed it."""
    diff: list[str] | None
    """The lines of a unified diff from A to B, without the two that name the file."""
    note: str | None
    """Why there is no diff."""


@dataclass(frozen=True)
class CodeDiff:
    files: list[FileChange] = field(default_factory=list)
    bundles: Difference | None = None
    """Set if some of a fork's steps were made by other files than its own."""
    unavailable: str | None = None


@dataclass(frozen=True)
class VersionDiff:
    differences: list[Difference]
    only_a: list[str]
    only_b: list[str]
    not_recorded: list[str]
    """The ids of the jobs whose versions are not known."""


@dataclass(frozen=True)
class Reading:
    """A metric of both jobs at one step."""

    name: str
    layer: str | None
    a: float
    b: float
    difference: float
    """Relative. It is infinite if only one is finite."""


@dataclass(frozen=True)
class Parting:
    step: int
    stage: Stage
    """The earliest part of that step that differs."""
    readings: list[Reading]
    """All that differ at that step: by stage, and then the largest difference first."""
    previous_step: int
    """The last step before at which both measured the first of these, or 0."""


@dataclass(frozen=True)
class HistoryDiff:
    tolerance: float
    last_step: int = 0
    """The last step that both have."""
    compared_steps: int = 0
    """Comparing stops once they have parted, and leaves out the steps that either lacks."""
    first_inexact: Parting | None = None
    first_beyond: Parting | None = None
    first_in_layer: Parting | None = None
    """Where the norms of a layer are first beyond the tolerance."""
    largest_before: float = 0.0
    """The largest difference before `first_beyond`, or in all steps without one."""
    layers: list[str] = field(default_factory=list)
    """Those that both measure."""
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    unavailable: str | None = None


@dataclass(frozen=True)
class JobDiff:
    a: JobSummary
    b: JobSummary
    settings: list[Difference]
    code: CodeDiff
    versions: VersionDiff
    history: HistoryDiff
