import pytest

from quadriga.train.checkpoints.cost import SaveCost
from quadriga.train.reporting.reporter import Reporter


def live_through_saves(cost, count, slowed_step_seconds):
    """Steps take 1 s, but for three beside each write. Returns the seconds put down to writes."""
    now, blamed = 0.0, 0.0
    for _ in range(count):
        for _ in range(5):
            now += 1
            blamed += cost.stepped(1, now)
        cost.paused(0.5)
        cost.written(now + 2.5 * slowed_step_seconds)
        for _ in range(3):
            now += slowed_step_seconds
            blamed += cost.stepped(slowed_step_seconds, now)
    return blamed


@pytest.mark.parametrize(("step_seconds", "slowing"), [(1.0, 0.0), (1.5, 1.5)])
def test_a_save_costs_its_pause_and_what_its_write_takes_from_the_steps(step_seconds, slowing):
    cost = SaveCost(assumed_seconds=9)
    assert live_through_saves(cost, 40, step_seconds) == pytest.approx(40 * slowing)
    assert cost.seconds == pytest.approx(0.5 + slowing, abs=1e-3)


def test_steps_that_happen_to_be_quick_never_make_a_save_cheaper_than_its_pause():
    cost = SaveCost(assumed_seconds=0)
    live_through_saves(cost, 10, 0.5)
    assert cost.seconds == 0.5


def test_slowed_time_is_reported_as_checkpoints_and_not_as_steps():
    events = []
    reporter = Reporter(events.append)
    reporter.on_activity("steps")
    reporter.on_save_overhead(1000)
    reporter.close()
    reporter.close()
    assert len(events) == 2
    for spent in (event.progress.seconds_spent for event in events):
        assert spent["steps"] == 0 < spent["checkpoint"] < 1000
