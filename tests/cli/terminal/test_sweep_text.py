import dataclasses
import io
import json
import sys
from types import SimpleNamespace

import pytest

from quadriga.cli.terminal.sweep_text import change_lines, describe, exact, ranking
from quadriga.cli.terminal.watch_sweep import watch_sweep
from quadriga.client.sweep_records import sweep_summary, with_jobs
from quadriga.v1.sweep_service_pb2 import Sweep
from quadriga.wire.jobs.job_file import job_from_keys
from tests.support.statuses import status_of


def sweep_of(*states):
    trials = [
        {
            "job_id": f"job{number}",
            "number": number,
            "parameters_json": json.dumps({"optimizer.learning_rate": number / 3}),
            "state": f"TRIAL_STATE_{state}",
            "value": number,
            "step": 5,
            "steps": 20,
            "reason": "[red] \x1b[2J",
        }
        for number, state in enumerate(states, 1)
    ]
    spec = {"sweep": {"metric": "eval/loss"}}
    return sweep_summary(Sweep(spec=spec, total_trials=len(trials), trials=trials))


def test_a_ranking_that_lacks_room_still_shows_what_runs():
    trials = sweep_of(*["COMPLETED"] * 5, "RUNNING", "QUEUED").trials
    assert ranking("eval/loss", trials, rows=3).splitlines() == [
        "  RANK  TRIAL  JOB   STATE      STEP  eval/loss  learning_rate",
        "  1     1      job1  completed  5/20  1          0.3333",
        "  2     2      job2  completed  5/20  2          0.6667",
        "  6     6      job6  running    5/20  6          2",
        "  and 4 more",
    ]


def test_plain_lines_tell_each_start_and_end_once():
    story = [
        sweep_of("COMPLETED", "RUNNING", "QUEUED"),
        sweep_of("COMPLETED", "RUNNING", "QUEUED"),
        sweep_of("COMPLETED", "STOPPED", "FAILED"),
    ]
    pairs = zip([None, *story], story, strict=False)
    assert [line for before, after in pairs for line in change_lines(before, after)] == [
        "Trial 2 (job job2) runs with learning_rate=0.6667",
        "Trial 2 (job job2) stopped at step 5/20: eval/loss 2",
        "Trial 3 (job job3) failed, with learning_rate=1: [red] \x1b[2J",
    ]


def test_on_a_terminal_failures_scroll_above_a_ranking_that_fits(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    for name, value in {"TERM": "xterm", "LINES": "10", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    story = [sweep_of(*["COMPLETED"] * 30, state) for state in ("RUNNING", "FAILED")]
    watch_sweep(SimpleNamespace(watch_summary=lambda _: story, status=lambda: None))
    before, _, after = terminal.getvalue().partition("learning_rate=10.33: [red] \\x1b[2J\n")
    assert "job31  running" in before
    assert "job5  completed" in after.rpartition("RANK")[2]
    assert "and 26 more" in after


@pytest.mark.parametrize("value", [1e-05, 3, "relu", "true", "3", "a, b", None, [1, "x"], {"k": 1}])
def test_a_printed_parameter_can_be_typed_again(value):
    job = {"task": "task.py:build", "steps": 1, "batch_size": 1}
    assert job_from_keys(job, [f"args.x={exact(value)}"]).args == {"x": value}


@pytest.mark.parametrize("step", [5, 9])
def test_the_best_trial_says_if_its_checkpoint_is_later_than_its_value(step):
    sweep = sweep_of("COMPLETED")
    sweep = dataclasses.replace(sweep, best=sweep.trials[0])
    text = describe(with_jobs(sweep, [dataclasses.replace(status_of(step=step), id="job1")]))
    assert ("ranked at step 5, and has since gone on to 9." in text) == (step == 9)
