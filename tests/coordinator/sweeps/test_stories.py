"""Sweeps from start to end, on a hand-turned clock."""

import json
import math

import pytest

from quadriga.coordinator.api.sweep_messages import sweep_message
from quadriga.coordinator.state import jobs, sweeps
from quadriga.coordinator.state.cluster import LINGER_SECONDS
from quadriga.coordinator.sweeps import ranking, study
from tests.support.service.sweep_story import SweepStory
from tests.support.service.trainer_events import saved, started, steps


@pytest.fixture
def story():
    story = SweepStory()
    story.join("a", devices=1)
    return story


def grid(story, count, **keys):
    return story.sweep({"args.x": list(range(1, count + 1))}, **keys)


def run_with(story, *values):
    """Runs the next trials in the order of their numbers, to these values."""
    for value in values:
        (job,) = story.cluster.running.values()
        story.run_trial(job, value)


def test_a_grid_runs_each_setting_once_and_of_equal_bests_names_the_first(story):
    parameters = {"optimizer.learning_rate": [0.1, 0.2], "args.width": [8, 16]}
    sweep = story.sweep(parameters, job={"priority": -1, "name": "n"}, stop_early=False, user="ann")
    run_with(story, 3.0, 1.0, 2.0, 1.0)

    made = [story.trial(sweep, number) for number in (1, 2, 3, 4)]
    assert [(j.spec.optimizer.learning_rate, json.loads(j.spec.args_json)) for j in made] == [
        (rate, {"width": width}) for rate in (0.1, 0.2) for width in (8, 16)
    ]
    assert {(j.user, j.spec.priority, j.spec.HasField("sweep")) for j in made} == {
        ("ann", -1, False)
    }
    message = sweep_message(sweep)
    assert story.state(sweep) == "succeeded"
    assert [trial.number for trial in message.trials] == [2, 4, 3, 1]
    assert message.best == story.view(made[1]).trial
    assert (message.best.value, made[1].spec.name) == (made[1].training.metrics["eval/loss"], "n-2")


def test_trials_fill_the_devices_and_few_wait(story):
    story.join("b", devices=6)
    sweep = story.sweep({"args.x": {"min": 0.0, "max": 1.0}}, trials=100)
    assert ranking.counts(sweep) == {"running": 7, "queued": 1}
    story.join("c", devices=3)
    assert ranking.counts(sweep) == {"running": 10, "queued": 2}


def test_free_devices_that_do_not_suit_it_draw_no_flood_of_trials(story):
    story.join("b", devices=64)
    sweep = grid(story, 100, job={"resources": {"platform": "tpu"}})
    assert (story.state(sweep), ranking.counts(sweep)) == ("queued", {"queued": 4})


def test_max_running_holds_although_devices_are_free(story):
    story.join("b", devices=4)
    sweep = grid(story, 5, max_running=2)
    story.run_trial(story.trial(sweep, 1), 1.0)
    assert story.trial_states(sweep) == ["completed", "running", "running"]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_trial_that_is_behind_at_a_rung_stops_there_and_says_why(story, mode, sign):
    sweep = grid(story, 4, mode=mode)
    run_with(story, sign * 2.0, sign * 3.0, sign * 1.0)
    late = story.trial(sweep, 4)
    story.evaluate(late, 10, sign * 0.5)
    story.run_trial(late, sign * 1.5)

    assert story.trial_states(sweep) == ["completed", "stopped", "completed", "stopped"]
    assert [trial.step for trial in sweep.trials] == [160, 10, 160, 40]
    assert [trial.number for trial in ranking.ranked(sweep)] == [3, 1, 4, 2]
    view = story.view(late)
    assert f"at step 40, its eval/loss of {sign * 1.5} ranked 2 of 3" in view.trial.reason
    assert (view.checkpoint.step, view.error, view.attempts[0].detail) == (
        40,
        "",
        view.trial.reason,
    )


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
@pytest.mark.parametrize(
    ("step", "rival", "stops"),
    [(19, 1.0, [True, False]), (20, 1.0, [False, False]), (19, 3.0, [False, True])],
)
def test_arriving_just_ahead_of_a_better_trial_is_no_reason_to_go_on(
    story, mode, sign, step, rival, stops
):
    story.join("b", devices=1)
    sweep = grid(story, 2, mode=mode)
    first, second = story.trial(sweep, 1), story.trial(sweep, 2)
    story.evaluate(first, step, sign * 2.0)
    assert not story.is_told_to_stop(first)
    story.evaluate(second, 10, sign * rival)
    assert [story.is_told_to_stop(job) for job in (first, second)] == stops


def test_of_trials_that_run_side_by_side_few_go_on_even_if_the_worst_come_first(story):
    story.join("b", devices=7)
    sweep = grid(story, 8)
    trials = [story.trial(sweep, number) for number in range(1, 9)]
    for number, job in enumerate(trials):
        story.evaluate(job, 10, 9.0 - number)
    assert [story.is_told_to_stop(job) for job in trials] == [True] * 6 + [False] * 2


def test_an_evaluation_that_a_rollback_repeats_counts_once(story):
    sweep = grid(story, 2)
    run_with(story, 2.0)
    second = story.trial(sweep, 2)
    story.evaluate(second, 20, 1.0)
    story.exit(second, "CRASHED")
    story.evaluate(second, 20, 5.0)
    assert (second.trial.rungs, story.is_told_to_stop(second)) == ([(10, 1.0)], False)


def test_a_preempted_trial_goes_on_and_no_other_is_made_for_it(story):
    sweep = grid(story, 2, stop_early=False)
    first = story.trial(sweep, 1)
    story.evaluate(first, 20, 1.0)
    urgent = story.submit(priority=1)
    story.say(first, saved(20))
    story.exit(first, "STOPPED")
    story.exit(urgent, "SUCCEEDED")
    story.run_trials(lambda _: 1.0)
    assert (story.trial_states(sweep), len(first.attempts)) == (["completed"] * 2, 2)


def test_a_stopped_trial_that_is_resumed_runs_to_its_end_and_may_become_the_best(story):
    sweep = grid(story, 2)
    run_with(story, 1.0, 2.0)
    stopped = story.trial(sweep, 2)
    story.resume(stopped)
    story.evaluate(stopped, 40, 9.0)
    assert (story.state(sweep), story.is_told_to_stop(stopped)) == ("running", False)
    story.run_trial(stopped, 0.5)
    assert (story.state(sweep), ranking.best(sweep).number) == ("succeeded", 2)


def test_a_trial_that_is_given_more_steps_keeps_its_place(story):
    sweep = grid(story, 2, stop_early=False)
    run_with(story, 1.0, 2.0)
    before = sweep_message(sweep)
    story.resume(longer := story.trial(sweep, 2), steps=320)
    story.advance(LINGER_SECONDS + 1, stride=10)
    story.run_trial(longer, 0.1)
    assert (sweep_message(sweep), story.cluster.sweeps) == (before, {})


def test_trials_that_diverge_or_fail_do_not_end_the_sweep_or_hold_others_back(story):
    sweep = grid(story, 4)
    story.evaluate(first := story.trial(sweep, 1), 10, 0.1)
    story.say(first, steps(11, 20, lambda _: {"loss": math.nan}))
    story.exit(first, "FAILED", "10 steps in a row were not finite.")
    story.exit(story.trial(sweep, 2), "FAILED", "No such layer.\nMore.")
    run_with(story, math.nan, 5.0)
    assert story.trial_states(sweep) == ["diverged", "failed", "diverged", "completed"]
    assert (sweep.trials[1].reason, sweep.trials[2].step) == ("No such layer.", 10)
    assert (story.state(sweep), ranking.best(sweep).value) == ("succeeded", 5.0)


def test_if_the_leader_fails_late_the_best_stopped_trial_goes_on(story):
    story.join("b", devices=1)
    sweep = grid(story, 3)
    story.evaluate(leader := story.trial(sweep, 1), 40, 1.0)
    story.run_trial(story.trial(sweep, 2), 3.0)
    story.run_trial(story.trial(sweep, 3), 2.0)
    story.exit(leader, "FAILED")
    story.run_trials(lambda _: 2.0)
    assert story.trial_states(sweep) == ["failed", "stopped", "completed"]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_trial_that_only_a_diverged_one_beat_goes_on_although_a_worse_completed(
    story, mode, sign
):
    story.join("b", devices=1)
    sweep = grid(story, 4, mode=mode)
    story.run_trial(story.trial(sweep, 1), sign * 9.0)
    story.evaluate(too_fast := story.trial(sweep, 2), 40, sign * 1.0)
    story.run_trial(story.trial(sweep, 3), sign * 3.0)
    story.run_trial(story.trial(sweep, 4), sign * 2.0)
    story.run_trial(too_fast, math.nan)
    story.run_trials(lambda _: sign * 2.0)
    assert story.trial_states(sweep) == ["completed", "diverged", "stopped", "completed"]
    assert (story.state(sweep), ranking.best(sweep).number) == ("succeeded", 4)


@pytest.mark.parametrize("last", [4.0, math.nan])
def test_with_early_stopping_a_trial_is_judged_and_ranked_by_its_best_checkpoint(story, last):
    sweep = grid(story, 2, job={"early_stopping": {"patience": 3}})
    run_with(story, 2.0)
    overfits = story.trial(sweep, 2)
    for step, value in ((10, 1.5), (20, 1.0), (30, 3.0), (40, 3.5), (50, last)):
        story.evaluate(overfits, step, value)
        story.say(overfits, saved(step, best=min(step, 20)))
    assert not story.is_told_to_stop(overfits)
    story.exit(overfits, "SUCCEEDED")
    assert (ranking.best(sweep).number, ranking.best(sweep).value) == (2, 1.0)
    assert len(overfits.trial.evaluations) <= 3


def test_a_sweep_whose_trials_all_fail_says_why_and_can_be_tried_again(story):
    sweep = grid(story, 2)
    for number in (1, 2):
        story.exit(story.trial(sweep, number), "FAILED", "The data is away.")
    assert story.state(sweep) == "failed"
    assert sweep.error.startswith("No trial completed: 2 failed. Trial 1")
    assert sweep.error.endswith("The data is away.")
    sweeps.resume(story.cluster, sweep)
    story.settle()
    story.run_trials(lambda _: 1.0)
    assert (story.state(sweep), story.trial_states(sweep)) == ("succeeded", ["completed"] * 2)


@pytest.mark.parametrize(("count", "ran"), [(1, 1), (50, 3)])
def test_a_misnamed_metric_ends_the_sweep_soon_and_names_the_right_one(story, count, ran):
    sweep = grid(story, count, metric="eval/los", mode="min")
    story.run_trials(lambda _: 1.0)
    assert (story.state(sweep), ranking.counts(sweep)["failed"]) == ("failed", ran)
    assert sweep.error.endswith("It never reported eval/los. Did you mean 'eval/loss'?")


def test_a_cancelled_sweep_ends_with_its_trials_and_resumes_all_but_the_stopped(story):
    sweep = grid(story, 6)
    run_with(story, 1.0, 2.0)
    story.say(third := story.trial(sweep, 3), started())
    sweeps.cancel(story.cluster, sweep, story.now)
    story.settle()
    assert story.state(sweep) == "running"
    story.exit(third, "STOPPED")
    assert story.state(sweep) == "cancelled"
    assert story.trial_states(sweep) == ["completed", "stopped", "cancelled", "cancelled"]

    sweeps.resume(story.cluster, sweep)
    story.settle()
    story.run_trials(lambda _: 0.5)
    assert story.trial_states(sweep) == ["completed", "stopped", *["completed"] * 4]


def test_a_trial_that_is_cancelled_or_deleted_is_not_made_again(story):
    sweep = grid(story, 3, stop_early=False)
    story.cancel(story.trial(sweep, 2))
    run_with(story, 1.0)
    jobs.delete(story.cluster, story.trial(sweep, 1), story.now)
    run_with(story, 2.0)
    assert story.state(sweep) == "succeeded"
    assert [trial.number for trial in ranking.ranked(sweep)] == [3, 2]


def test_a_setting_between_valid_corners_that_is_invalid_fails_only_its_trial(story):
    parameters = {"microbatch_size": {"min": 1, "max": 4}}
    sweep = story.sweep(parameters, job={"batch_size": 4}, stop_early=False)
    story.run_trials(lambda _: 1.0)
    assert story.trial_states(sweep) == ["completed", "completed", "failed", "completed"]
    assert "not a multiple of microbatch_size 3" in sweep.trials[2].reason


def test_an_error_in_optuna_fails_that_sweep_alone(story, monkeypatch):
    monkeypatch.setattr(study, "propose", lambda *_: 1 / 0)
    sweep = grid(story, 2)
    assert (story.state(sweep), "ZeroDivisionError" in sweep.error) == ("failed", True)
