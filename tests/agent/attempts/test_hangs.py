import os
import signal
import time

from quadriga.agent.attempts.hangs import HangDetector
from quadriga.v1.trainer_pb2 import PHASE_PREPARING, PHASE_SAVING, PHASE_TRAINING
from tests.support.waiting import wait_until


def stalls_at(detector, seconds):
    return (
        detector.after_silence(seconds).is_stalled
        and not detector.after_silence(seconds - 1).is_stalled
    )


def test_training_may_pause_for_a_minute_or_ten_of_its_longest_gaps():
    detector = HangDetector().after_progress(PHASE_TRAINING)
    assert stalls_at(detector, 60)
    detector = detector.after_silence(20).after_progress(PHASE_TRAINING)
    assert stalls_at(detector.after_silence(1).after_progress(PHASE_TRAINING), 200)


def test_a_long_compilation_or_save_does_not_loosen_the_rule_for_training():
    detector = HangDetector().after_silence(900).after_progress(PHASE_SAVING).after_silence(900)
    assert stalls_at(detector.after_progress(PHASE_TRAINING), 60)


def test_the_jobs_timeout_replaces_the_default_but_leaves_slow_phases_half_an_hour():
    assert stalls_at(HangDetector(5).after_progress(PHASE_TRAINING), 5)
    for phase in (PHASE_PREPARING, PHASE_SAVING):
        assert stalls_at(HangDetector(5).after_progress(phase), 1800)
        assert stalls_at(HangDetector(7200).after_progress(phase), 7200)


def test_a_job_bounds_its_start_and_its_saves_each_by_the_setting_that_the_stall_names():
    detector = HangDetector(7200, start_timeout_seconds=20, save_timeout_seconds=30)
    for phase, seconds, setting in (
        (PHASE_PREPARING, 20, "start_timeout_seconds"),
        (PHASE_SAVING, 30, "save_timeout_seconds"),
        (PHASE_TRAINING, 7200, "hang_timeout_seconds"),
    ):
        assert stalls_at(detector.after_progress(phase), seconds)
        assert setting in detector.after_progress(phase).after_silence(seconds).advice


def test_a_process_that_stays_suspended_gets_no_more_time_for_being_in_a_slow_phase():
    for phase in (PHASE_PREPARING, PHASE_SAVING):
        detector = (
            HangDetector(5)
            .after_progress(phase)
            .after_silence(100)
            .after_silence(4, suspended=True)
        )
        assert detector.after_silence(1, suspended=True).is_stalled
        assert not detector.after_silence(1).after_silence(4, suspended=True).is_stalled


def test_stalled_trainers_are_reported_after_their_stacks_and_left_alive(coordinator, agent):
    spec = {"hang_timeout_seconds": 0.5}
    chatter = "def stuck():\n while True: print('alive'); time.sleep(0.05)\nstep(1); stuck()"
    chatty = coordinator.assign(chatter, spec=spec)
    stop_itself = "step(1); os.kill(os.getpid(), signal.SIGSTOP)"
    suspended = coordinator.assign(stop_itself, spec=spec, devices=[1])

    assert chatty.wait_for("stalled").silent_seconds >= 0.5
    stall = next(n for n, event in enumerate(chatty.events) if event.HasField("stalled"))
    assert any("in stuck" in event.log.text for event in chatty.events[:stall])
    suspended.wait_for("stalled")
    assert "The process is stopped" in suspended.log[-1]
    # The stopped process began its stall first, so in a gang it would be named as the cause.
    assert suspended.events[-1].time.ToNanoseconds() < suspended.events[-2].time.ToNanoseconds()
    assert not chatty.of_kind("exited")
    assert len(chatty.of_kind("stalled")) == 1


def test_time_for_which_the_host_slept_is_not_a_stall(coordinator, agent):
    script = "for n in range(1, 9999): step(n); time.sleep(0.1)"
    trainer = coordinator.assign(script, spec={"hang_timeout_seconds": 1.25})
    trainer.wait_for("progress")
    pids = [agent.process.pid, trainer.told("pid")]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(1.5)  # The sleep is the fault itself.
    steps_before = len(trainer.steps)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: len(trainer.steps) > steps_before + 5, "training to go on")
    assert not trainer.of_kind("stalled")
    assert not trainer.log
