"""Holds a trainer's log and metric names to their limits, whatever its agent lets through.

What is over a limit is dropped, and the log says so. Refusing the call would silence the
worker's other jobs too.
"""

from collections.abc import Mapping, Sequence

from quadriga.coordinator.model.entities import Attempt, Rank
from quadriga.wire import log_limits, metric_names

# These limits are this many times the agent's, since an agent adds lines of its own.
SLACK = 2
MAX_VERSIONS = 500
MAX_VERSION_CHARS = 100

TOO_MANY_LINES = (
    f"[quadriga] Lines are being dropped: the limit is {log_limits.LINES_PER_SECOND:,} a second."
)
TOO_MANY_NAMES = (
    f"[quadriga] Some metrics are not kept: a step may have {metric_names.MAX_NAMES:,}, with "
    f"names of up to {metric_names.MAX_NAME_CHARS} characters."
)
MALFORMED_STEPS = "[quadriga] Some steps are not kept, since their report is malformed: {}."


def limited_line(attempt: Attempt, rank: Rank, text: str, now: float) -> str | None:
    """Returns the text to store, if any. The allowance accrues, so a backlog is not a flood."""
    seconds = max(0.0, now - attempt.start_time)
    allowance = SLACK * (log_limits.BURST_LINES + seconds * log_limits.LINES_PER_SECOND)
    was_flooding, rank.is_flooding = rank.is_flooding, rank.counted_lines >= allowance
    if len(text) > (most := SLACK * log_limits.MAX_LINE_CHARS):
        text = f"{text[:most]} [line cut]"
    if not rank.is_flooding:
        rank.counted_lines += log_limits.counted_lines(text)
        return text
    return None if was_flooding else TOO_MANY_LINES


def are_within_limits(names: Sequence[str]) -> bool:
    longest = max(map(len, names), default=0)
    return len(names) <= metric_names.MAX_NAMES and longest <= metric_names.MAX_NAME_CHARS


def limited_names(names: Sequence[str]) -> list[str]:
    """Keeps the built-in metrics, then the shortest names, so that deep layers go first."""
    kept = [name for name in names if len(name) <= metric_names.MAX_NAME_CHARS]
    essential = metric_names.BUILT_IN | {metric_names.EVAL_LOSS}
    kept.sort(key=lambda name: (name not in essential, len(name), name))
    return kept[: metric_names.MAX_NAMES]


def limited_versions(versions: Mapping[str, str]) -> dict[str, str]:
    """Every attempt's record holds them."""
    kept = sorted(versions.items())[:MAX_VERSIONS]
    return {name[:MAX_VERSION_CHARS]: version[:MAX_VERSION_CHARS] for name, version in kept}
