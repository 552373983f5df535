"""How long an agent's call is held, which is what bounds the rate of calls."""

from quadriga.v1.agent_service_pb2 import ReconcileRequest
from quadriga.wire.event_batching import REQUEST_BUDGET_BYTES, is_urgent

HEARTBEAT_SECONDS = 5.0
HEARTBEATS_PER_TIMEOUT = 4
CALLS_PER_SECOND = 200
# A large cluster's agents call this much more rarely, and one call may still be lost unharmed.
MAX_STRETCH = 1.5
# A trainer reports no more often than this by itself.
MIN_HOLD_SECONDS = 0.25


def hold_seconds(request: ReconcileRequest, worker_count: int, timeout_seconds: float) -> float:
    """For a request whose assignments are current. Its events are applied before the hold."""
    heartbeat_seconds = min(HEARTBEAT_SECONDS, timeout_seconds / HEARTBEATS_PER_TIMEOUT)
    turn_seconds = min(worker_count / CALLS_PER_SECOND, MAX_STRETCH * heartbeat_seconds)
    if request.leaving:
        return 0.0
    if not any(report.events for report in request.trainers):
        return max(heartbeat_seconds, turn_seconds)
    if turn_seconds < MIN_HOLD_SECONDS or _is_pressing(request):
        return 0.0
    return turn_seconds


def _is_pressing(request: ReconcileRequest) -> bool:
    return (
        request.draining
        or request.ByteSize() > REQUEST_BUDGET_BYTES / 2
        or any(is_urgent(event) for report in request.trainers for event in report.events)
    )
