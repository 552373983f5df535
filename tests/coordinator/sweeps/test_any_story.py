"""Whatever people, trainers and workers do to a sweep, it ends, and agrees with its jobs."""

import math
import random

import pytest

from quadriga.coordinator.state import jobs, sweeps
from quadriga.coordinator.sweeps import ranking
from tests.support.service.sweep_story import SweepStory

TRIALS = 6


def disturb(story, sweep, chance):
    job = chance.choice(list(story.cluster.jobs.values()))
    is_running, action = story.state(job) == "running", chance.randrange(12)
    if action == 0:
        sweeps.cancel(story.cluster, sweep, story.now)
    elif action == 1 and sweep.has_ended:
        sweeps.resume(story.cluster, sweep)
    elif action == 2:
        story.cancel(job)
    elif action == 3 and job.has_ended and story.state(job) != "succeeded":
        story.resume(job, **chance.choice([{}, {}, {"steps": 200}]))
    elif action == 4 and job.has_ended and len(story.cluster.jobs) > 1:
        jobs.delete(story.cluster, job, story.now)
    elif action == 5 and is_running:
        story.exit(job, chance.choice(["FAILED", "CRASHED", "STOPPED"]))
    elif action == 6:
        story.join("a", devices=2)  # Its agent restarts.
    elif action in (7, 8) and is_running and job.attempt.last_step < 40:
        story.evaluate(job, 40, chance.choice([1.0, 2.0, 3.0, math.nan]))
    elif is_running:
        story.run_trial(job, chance.random())
    story.advance(0.5)


@pytest.mark.parametrize("seed", range(5))
def test_a_disturbed_sweep_ends_and_agrees_with_its_jobs(seed):
    story, chance = SweepStory(), random.Random(seed)
    story.join("a", devices=2)
    sweep = story.sweep({"args.x": list(range(TRIALS))}, max_running=chance.choice([1, 9]))
    for _ in range(60):
        disturb(story, sweep, chance)
        assert not sweep.has_ended or all(trial.has_ended for trial in sweep.trials)
    for _ in range(TRIALS):
        story.run_trials(lambda _: chance.random())
        story.advance(10, stride=10)

    assert sweep.has_ended
    assert len({trial.parameters["args.x"] for trial in sweep.trials}) == len(sweep.trials)
    assert len(sweep.trials) == TRIALS or story.state(sweep) == "cancelled"
    assert {t.job_id for t in ranking.ranked(sweep)} == story.cluster.jobs.keys()
    completed = [
        job.training.metrics["eval/loss"]
        for job in story.cluster.jobs.values()
        if story.state(job) == "succeeded" and not job.trial.is_frozen
    ]
    best = ranking.best(sweep)
    assert (best and best.value) == min(completed, default=None)
