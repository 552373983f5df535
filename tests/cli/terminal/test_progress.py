import io
import sys

from quadriga.cli.terminal.job_text import change_lines, progress_line
from quadriga.cli.terminal.output import note
from quadriga.cli.terminal.progress import PlainLines, progress_display
from tests.support.statuses import status_of

ON_A = {"placements": [{"worker_id": "a", "devices": [0, 1]}]}


def test_a_progress_line_has_the_metrics_the_throughput_and_the_time_left():
    metrics = {"loss": 2.0, "perplexity": 7.389, "grad_norm": 0.5, "grad_norm/head": 0.1}
    running = {"step": 250, "steps": 2000, "metrics": metrics, "steps_per_second": 20}
    assert progress_line(status_of(**running, setup={"tokens_per_step": 768})) == (
        "step 250/2000  loss 2  perplexity 7.389  grad_norm 0.5  15,360 tokens/s  1m28s left"
    )
    assert "240 examples/s" in progress_line(status_of(**running))
    assert "reward 0.5" in progress_line(status_of(**running | {"metrics": {"reward": 0.5}}))


def test_plain_lines_come_every_few_seconds_and_for_the_last_step(capsys):
    now = 0
    display = PlainLines(clock=lambda: now)
    for now in range(9):
        display(status_of(step=now))
    display(status_of("SUCCEEDED", step=100))
    assert capsys.readouterr().err.splitlines() == ["step 1/100", "step 6/100", "step 100/100"]


def test_on_a_terminal_notes_scroll_above_the_live_line_as_they_were_written(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with progress_display() as display:
        display(status_of(step=5))
        note("[/bold] :smile: \x1b[2J")
    before, _, after = terminal.getvalue().partition("[/bold] :smile: \\x1b[2J\n")
    assert "step 5/100" in before
    assert "step 5/100" in after


def test_news_tells_each_change_once():
    first = ON_A | {"number": 1}
    crashed = first | {"outcome": "OUTCOME_CRASHED", "detail": "Killed."}
    spike = {"kind": "JOB_EVENT_KIND_LOSS_SPIKE", "step": 7, "message": "It rose."}
    later = {"attempts": [crashed, ON_A | {"number": 2}], "events": [spike]}
    story = [
        status_of("QUEUED", wait_reason="No room.", queue_position=2),
        status_of("QUEUED", wait_reason="No room.", queue_position=2),
        status_of(attempts=[first]),
        status_of(**later),
        status_of(**later, metrics={"eval/initial/loss": 2}),
        status_of(**later, metrics={"eval/initial/loss": 2, "eval/loss": 1.5}),
        status_of(**later, metrics={"eval/initial/loss": 2, "eval/loss": 1.5}),
    ]
    pairs = zip([None, *story], story, strict=False)
    assert [line for before, after in pairs for line in change_lines(before, after)] == [
        "Queued: No room. Place 2 in line.",
        "Attempt 1 runs on 2 devices of a.",
        "Attempt 1 ended: crashed. Killed.",
        "Attempt 2 runs on 2 devices of a.",
        "step 7, loss spike: It rose.",
        "eval/initial/loss 2",
        "eval/loss 1.5",
    ]
