import asyncio
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from quadriga.coordinator.monitoring import series
from quadriga.coordinator.monitoring.exporter import scrape
from quadriga.coordinator.state import workers
from quadriga.coordinator.state.cluster import LINGER_SECONDS
from quadriga.v1.trainer_pb2 import TrainerEvent
from tests.support.service.sweep_story import SweepStory
from tests.support.service.trainer_events import exited, saved, started, steps

SETUP = {"tokens_per_step": 100, "flops_per_step": 2e9, "peak_flops_per_second": 1e11}
SPIKE = TrainerEvent(job_event={"kind": "JOB_EVENT_KIND_LOSS_SPIKE", "step": 3})
NON_FINITE = TrainerEvent(job_event={"kind": "JOB_EVENT_KIND_NON_FINITE", "step": 3})


def every_value(step):
    layers = {f"{family}/block": 0.5 for family in ("grad_norm", "param_norm", "update_ratio")}
    singles = ("grad_norm", "learning_rate", "grad_noise_scale", "param_norm", "data_wait_seconds")
    return {
        **layers,
        **dict.fromkeys(singles, 1),
        "loss": 2,
        "perplexity": 7,
        "head/accuracy": 0.9,
        "clipped": step % 2,
        "eval/loss": 3,
        "eval/perplexity": 20,
        "eval/accuracy": 0.8,
        **({"skipped": 1} if step == 2 else {}),
    }


def samples(story):
    page = asyncio.run(scrape(story.cluster, story.now)).decode()
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def scraped(story):
    """Values by name, and by the value of the series' own label where it has one."""
    return {
        ":".join(
            [sample.name.removeprefix("quadriga_")]
            + [value for label, value in sample.labels.items() if not label.startswith("job_")]
        ): sample.value
        for sample in samples(story)
    }


@pytest.fixture
def job(story):
    story.join("a", "b")
    return story.submit(4, batch_size=8)


def test_a_gang_is_exported_once_with_its_history_speed_and_hosts(story, job):
    story.advance(1)
    story.say(job, started(**SETUP), steps(1, 10, every_value, {"steps": 0.5}), saved(10), SPIKE)
    story.say(job, steps(1, 0, seconds={"data": 3}, probe_seconds=0.2), on="b")
    expected = {
        "train_step": 10,
        "train_loss": 2,
        "train_perplexity": 7,
        "train_layer_update_ratio:block": 0.5,
        "train_aux:head/accuracy": 0.9,
        "eval_perplexity": 20,
        "eval_aux:accuracy": 0.8,
        "train_clipped_ratio": 0.5,
        "train_skipped_steps_total": 1,
        "train_spikes_total:loss": 1,
        "train_examples_per_second": 80,
        "train_tokens_per_second": 1000,
        "train_mfu_ratio": 0.2,
        "job_goodput_ratio": 0.5,
        "checkpoint_step": 10,
        "host_data_wait_seconds_total:b": 3,
        "host_probe_seconds:b": 0.2,
        "jobs:running": 1,
        "workers:ready": 2,
        "devices:busy": 4,
    }
    values = scraped(story)
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert [name for name in values if "_aux" in name] == [
        "eval_aux:accuracy",
        "train_aux:head/accuracy",
    ]


def test_mfu_goes_by_the_flops_that_steps_of_several_lengths_really_took(story, job):
    story.say(job, started(**SETUP), steps(1, 10))
    at_the_longest = scraped(story)["train_mfu_ratio"]
    story.say(job, steps(11, 20, flops_per_step=SETUP["flops_per_step"] / 4))
    assert scraped(story)["train_mfu_ratio"] == pytest.approx(at_the_longest / 4)


def test_what_was_not_measured_is_absent(story, job):
    story.say(job, started(flops_per_step=1e9), steps(1, 10))
    absent = {"train_mfu_ratio", "train_tokens_per_second", "train_clipped_ratio", "eval_loss"}
    assert absent.isdisjoint(scraped(story))


def test_names_stay_text_and_values_that_are_not_finite_stay_numbers(story):
    story.join("a")
    name, aux = 'a "b" \\n {c}', 'x"} 1\nquadriga_leader{a="\\'
    job = story.submit(name=name)
    story.say(job, started(), steps(1, 1, lambda _: {aux: -math.inf, "loss": math.nan}))
    by_name = {sample.name: sample for sample in samples(story)}
    assert by_name["quadriga_train_aux"].labels == {"job_id": job.id, "job_name": name, "name": aux}
    assert by_name["quadriga_train_aux"].value == -math.inf
    assert math.isnan(by_name["quadriga_train_loss"].value)


def test_a_spike_between_scrapes_shows_for_a_minute(story, job):
    story.say(job, started(), steps(1, 9, lambda step: {"grad_norm": 50 if step == 4 else 1}))
    story.advance(59)
    story.say(job, steps(10, 11, lambda step: {"grad_norm": 13 - step}))
    assert (scraped(story)["train_grad_norm"], scraped(story)["train_grad_norm_max"]) == (2, 50)
    story.advance(7)
    assert scraped(story)["train_grad_norm_max"] == 3
    story.say(job, steps(12, 13, lambda step: {"grad_norm": math.nan if step == 12 else 1}))
    assert scraped(story)["train_grad_norm_max"] == math.inf


def test_a_job_that_stops_making_steps_has_no_speed(story, job):
    story.say(job, started(), steps(1, 10))
    story.advance(20)
    assert scraped(story)["train_steps_per_second"] == 0


def test_a_model_with_thousands_of_layers_stays_within_the_cap(story, job):
    story.say(job, started(), steps(1, 1, lambda _: {f"grad_norm/{n}": 1 for n in range(3000)}))
    assert sum("layer_grad_norm" in name for name in scraped(story)) == series.MAX_LABEL_VALUES


def test_a_jobs_series_leave_five_minutes_after_its_end(story, job):
    story.exit(job, "CRASHED")
    story.train(job, 3)
    story.exit(job, "SUCCEEDED")
    story.advance(LINGER_SECONDS - 1, stride=10)
    assert (scraped(story)["train_step"], scraped(story)["job_restarts_total:crashed"]) == (3, 1)
    story.advance(2)
    assert not [name for name in scraped(story) if name.startswith(("train_", "job_", "check"))]
    assert scraped(story)["jobs:succeeded"] == 1


def test_a_non_finite_step_between_scrapes_leaves_its_time(story, job):
    story.train(job, 2)
    assert "train_non_finite_timestamp_seconds" not in scraped(story)
    happened = story.now
    story.say(job, NON_FINITE, steps(3, 9))
    story.advance(100, stride=10)
    assert scraped(story)["train_non_finite_timestamp_seconds"] == pytest.approx(happened, abs=1)


def test_only_a_running_job_has_an_attempts_start(story, job):
    story.advance(30, stride=10)
    story.exit(job, "CRASHED")
    assert scraped(story)["attempt_start_timestamp_seconds"] == pytest.approx(story.now, abs=1)
    story.exit(job, "SUCCEEDED")
    assert "attempt_start_timestamp_seconds" not in scraped(story)


def test_a_worker_is_silent_if_it_was_lost_without_leaving_or_being_drained(story):
    story.join("silent", "left", "well")
    story.call("left", leaving=True)
    last_call = story.now
    story.lose("silent")
    silent = {name: time for name, time in scraped(story).items() if name.startswith("silent_")}
    assert silent == {"silent_worker_timestamp_seconds:silent": pytest.approx(last_call, abs=1)}
    workers.drain(story.cluster, story.cluster.workers["silent"], story.now)
    assert "silent_worker_timestamp_seconds:silent" not in scraped(story)


@pytest.fixture
def swept():
    """Ann's sweep has a completed trial, a running one and a queued one."""
    story = SweepStory()
    story.join("a", devices=1)
    sweep = story.sweep({"args.width": [1, 2, 3]}, {"name": "widths"}, user="ann")
    story.run_trial(story.trial(sweep, 1), 0.25)
    return story


def test_a_sweep_is_exported_and_its_queued_trials_are_not_starved_while_one_runs(swept):
    [sweep_id] = swept.cluster.sweeps
    own = f"{sweep_id}:widths"
    expected = {
        "sweeps:running": 1,
        **{f"sweep_trials:{own}:{state}": 1 for state in ("completed", "running", "queued")},
        f"sweep_trials:{own}:failed": 0,
        f"sweep_target_trials:{own}": 3,
        f"sweep_best_value:{own}:eval/loss": 0.25,
        f"job_devices:{sweep_id}": 1,
    }
    assert scraped(swept).items() >= expected.items()
    assert "queue_oldest_timestamp_seconds" not in scraped(swept)
    swept.lose("a")
    assert "queue_oldest_timestamp_seconds" in scraped(swept)


def test_only_the_heaviest_users_and_the_oldest_sweeps_are_exported(swept, monkeypatch):
    swept.advance(100)
    swept.sweep({"args.width": [1, 2]}, {"name": "later"}, user="bob")
    swept.submit(user="bob")
    for limit in ("MAX_LABEL_VALUES", "MAX_SWEEPS"):
        monkeypatch.setattr(series, limit, 1)
    assert {name: value for name, value in scraped(swept).items() if "user_" in name} == {
        "user_recent_device_seconds:ann": pytest.approx(100, rel=0.05),
        "user_devices:ann": 1,
        "user_queued_jobs:bob": 2,
    }
    assert {sample.labels.get("sweep_name") for sample in samples(swept)} == {None, "widths"}


def test_only_a_worker_without_any_confinement_counts_as_unconfined(story):
    story.join("unsecured")
    story.join("partly", confines=True, confinement_gap="Jobs can signal each other.")
    story.join("none", confinement_gap="This kernel has no Landlock.")
    assert scraped(story)["unconfined_workers"] == 1
    story.lose("none")
    assert scraped(story)["unconfined_workers"] == 0


@pytest.fixture
def busy_coordinator(coordinator, agent):
    job = coordinator.submit(resources=agent.only, name='a "quoted" \\ name')
    coordinator.submit(4, resources=agent.only)
    agent.call()
    agent.say(job, started(), exited("CRASHED"))
    agent.say(job, started(**SETUP), steps(1, 4, every_value, probe_seconds=1), saved(4))
    agent.say(job, NON_FINITE)
    return coordinator


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_finds_nothing_wrong(busy_coordinator):
    page = busy_coordinator.fetch("/metrics")
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=page, text=True, capture_output=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_manual_lists_exactly_the_series_that_are_served(busy_coordinator, story, swept):
    served = re.findall(r"^# TYPE (\w+)", busy_coordinator.fetch("/metrics"), re.MULTILINE)
    story.join("silent")
    story.lose("silent")
    served += [sample.name for sample in [*samples(story), *samples(swept)]]
    manual = (Path(__file__).parents[3] / "docs/researcher/metrics.md").read_text()
    listed = re.findall(r"`(quadriga_\w+)", manual)
    assert set(served) == set(listed)
    names = {sample.labels.get("job_name") for sample in busy_coordinator.samples()}
    assert 'a "quoted" \\ name' in names
