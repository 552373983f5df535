"""What the agent hears of the loop."""

from types import SimpleNamespace

from quadriga.train.reporting import reporter as reporter_module
from quadriga.train.reporting.history import job_event
from quadriga.train.reporting.reporter import Reporter
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.step_blocks import StepBlock, StepRecord


def test_a_host_is_probed_before_a_save_but_never_delays_the_last_one(monkeypatch):
    monkeypatch.setattr(reporter_module, "PROBE_EVERY_SECONDS", 0.0)
    events = []
    reporter = Reporter(events.append, rank=1, gang_size=2)

    reporter.on_progress(1)
    reporter.on_activity("checkpoint")
    reporter.on_phase(trainer_pb2.PHASE_SAVING)
    reporter.on_activity("steps")
    reporter.on_progress(2)
    reporter.on_phase(trainer_pb2.PHASE_SAVING)
    reporter.on_activity("checkpoint")
    reporter.close()

    assert [event.progress.step for event in events if event.progress.probe_seconds] == [1]


def test_a_slow_read_after_a_save_is_reported_and_then_the_host_waits_for_the_save_again():
    events = []
    reporter = Reporter(events.append, rank=1, gang_size=2)

    reporter.on_progress(1)
    reporter.on_phase(trainer_pb2.PHASE_SAVING)
    reporter.on_activity("data")
    for seconds in (0.1, 1.5, 2.0):
        reporter.on_data_wait(seconds)
    reporter.on_activity("steps")

    phases = [trainer_pb2.Phase.Name(event.progress.phase) for event in events]
    assert phases == ["PHASE_TRAINING", "PHASE_SAVING", "PHASE_READING", "PHASE_SAVING"]


def test_alerts_wait_for_the_next_report_and_keep_their_order_among_other_events():
    sent = []
    alerting = Reporter(sent.append)
    alerting.on_event(job_event(job_pb2.JOB_EVENT_KIND_LOSS_SPIKE, 1, ""))
    assert not sent
    alerting.on_event(job_event(job_pb2.JOB_EVENT_KIND_STOPPED_EARLY, 2, ""))
    alerting.on_event(job_event(job_pb2.JOB_EVENT_KIND_NON_FINITE, 3, ""))
    assert [event.job_event.step for event in sent] == [1, 2]
    alerting.close()
    assert [event.job_event.step for event in sent[2:-1]] == [3]
    assert sent[-1].HasField("progress")


def test_an_evaluation_is_reported_at_once_unless_another_came_just_before(monkeypatch):
    now, sent = [0.0], []
    monkeypatch.setattr(reporter_module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    reporter = Reporter(sent.append)
    for step, now[0] in enumerate([5.0, 5.01], start=1):
        reporter.on_steps(StepBlock.of(StepRecord(step, 0.0, {"eval/loss": 1.0})))
        reporter.on_evaluation(step, {"eval/loss": 1.0})
        assert len(sent) == 1
