"""Decides how long an agent's call is held open, which bounds the rate of calls."""

from quadriga.v1.agent_service_pb2 import ReconcileRequest
from quadriga.wire.event_batching import REQUEST_BUDGET_BYTES, is_urgent

HEARTBEAT_SECONDS = 5.0
HEARTBEATS_PER_TIMEOUT = 4
CALLS_PER_SECOND = 200
# A large cluster's heartbeat is at most this much slower, so that one lost call does no harm.
MAX_STRETCH = 1.5
# A shorter hold would save nothing, since a trainer reports no more often than this.
MIN_HOLD_SECONDS = 0.25


def hold_seconds(request: ReconcileRequest, worker_count: int, timeout_seconds: float) -> float:
    """Returns how long to hold a call whose assignments are current, after applying its events."""
    heartbeat_seconds = min(HEARTBEAT_SECONDS, timeout_seconds / HEARTBEATS_PER_TIMEOUT)
    # If every agent waited this long between calls, they would make CALLS_PER_SECOND together.
    fair_seconds = min(worker_count / CALLS_PER_SECOND, MAX_STRETCH * heartbeat_seconds)
    if request.leaving:
        return 0.0
    if not any(report.events for report in request.trainers):
        return max(heartbeat_seconds, fair_seconds)
    if fair_seconds < MIN_HOLD_SECONDS or request.draining:
        return 0.0
    has_backlog = request.ByteSize() > REQUEST_BUDGET_BYTES / 2
    events = (event for report in request.trainers for event in report.events)
    return 0.0 if has_backlog or any(map(is_urgent, events)) else fair_seconds
