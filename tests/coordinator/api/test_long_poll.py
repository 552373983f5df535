import pytest

from quadriga.coordinator.api.long_poll import hold_seconds
from quadriga.v1.agent_service_pb2 import ReconcileRequest
from tests.support.service.trainer_events import (
    exited,
    log,
    rendezvous,
    saved,
    stalled,
    started,
    steps,
)


def held_for(*events, workers, timeout_seconds=20, **fields):
    request = ReconcileRequest(trainers=[{"events": events}], **fields)
    return hold_seconds(request, workers, timeout_seconds)


def test_routine_reports_wait_their_turn_as_the_cluster_grows_but_never_miss_a_heartbeat():
    routine = steps(1, 3), log("line"), saved(3)
    assert [held_for(*routine, workers=count) for count in (8, 200, 2000)] == [0, 1, 7.5]
    assert held_for(*routine, workers=2000, timeout_seconds=8) == 3


def test_idle_agents_call_more_rarely_only_in_a_large_cluster():
    assert [held_for(workers=count) for count in (8, 1200, 12_500)] == [5, 6, 7.5]


@pytest.mark.parametrize("event", [rendezvous("a:1"), started(), stalled(), exited("CRASHED")])
def test_what_others_wait_for_is_answered_at_once(event):
    assert held_for(log("line"), event, workers=2000) == 0


def test_an_agent_with_a_backlog_or_on_its_way_out_is_not_held_up():
    assert held_for(*[log("x" * 1000)] * 1000, workers=2000) == 0
    assert held_for(log("line"), workers=2000, draining=True) == 0
    assert held_for(workers=2000, leaving=True) == 0
