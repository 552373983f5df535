"""A sweep's page in real Chromium, on a real coordinator and under `quadriga ui`."""

import json
import math
import re

import pytest

from quadriga.v1 import sweep_service_pb2 as pb
from quadriga.v1.sweep_service_pb2_grpc import SweepServiceStub
from tests.support.service.cluster import Processes
from tests.support.service.coordinator_process import CoordinatorProcess, PlayedAgent
from tests.support.service.trainer_events import exited, job_spec, saved, started, steps
from tests.support.service.web_page import MARKUP
from tests.support.waiting import wait_until

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed.").expect
pytestmark = pytest.mark.slow

STEPS = 16
PARAMETERS = {
    "optimizer.learning_rate": {"min": 1e-4, "max": 1e-1, "log": True},
    "args.tag": ["plain", MARKUP],
    "env.KEY": ["hidden-a", "hidden-b"],
}
ORANGE, GREEN = [226, 112, 15], [18, 150, 122]
# The mean place of a colour's pixels, as shares of the canvas.
PLACE = """(canvas, [r, g, b]) => {
    const { width, height } = canvas;
    const copy = new OffscreenCanvas(width, height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, width, height);
    let [x, y, found] = [0, 0, 0];
    for (let i = 0; i < data.length; i += 4) {
        if (!data[i + 3] || Math.hypot(data[i] - r, data[i + 1] - g, data[i + 2] - b) > 8) continue;
        [x, y, found] = [x + (i / 4) % width, y + Math.floor(i / 4 / width), found + 1];
    }
    return found ? [x / found / width, y / found / height] : null;
}"""


class PlayedSweep:
    """A sweep of six trials, which run one at a time as the test says."""

    def __init__(self, coordinator):
        self.coordinator, self.agent = coordinator, PlayedAgent(coordinator, "sweeper", devices=1)
        self.stub, self.jobs = SweepServiceStub(coordinator.channel), []
        section = {"parameters_json": json.dumps(PARAMETERS), "trials": 6, "method": "random"}
        spec = job_spec(name=f"rates{MARKUP}", steps=STEPS, eval_every=4, sweep=section)
        self.id = self.stub.SubmitSweep(pb.SubmitSweepRequest(spec=spec)).sweep.id

    def run(self, loss, to_step, *ending):
        def assigned():
            ids = {one.job_id for one in self.agent.call().assignments}
            return next(iter(ids - {job.id for job in self.jobs}), None)

        def values(step):
            return {"loss": loss + 1 / step} | ({} if step % 4 else {"eval/loss": loss + 1 / step})

        job = self.coordinator.get(pb.Sweep(id=wait_until(assigned, "the next trial")))
        self.jobs.append(job)
        self.agent.say(job, started(), steps(1, to_step, values))
        self.agent.say(job, *ending)
        return job

    def stop_when_told(self, job):
        wait_until(lambda: self.agent.call().assignments[0].stop, "the trial's stop")
        self.agent.say(job, saved(4), exited("STOPPED"))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Trial 2 is the best, 3 blows up and is stopped, 4 diverges, 5 fails, and 6 is running."""
    coordinator = CoordinatorProcess(tmp_path_factory.mktemp("home"), "--worker-timeout", "600")
    try:
        coordinator.submit(name="by-hand", resources={"labels": {"no": "worker"}})
        sweep = PlayedSweep(coordinator)
        sweep.run(2.0, STEPS, saved(STEPS), exited("SUCCEEDED"))
        sweep.run(1.0, STEPS, saved(STEPS), exited("SUCCEEDED"))
        sweep.stop_when_told(sweep.run(1e9, 4))
        sweep.stop_when_told(sweep.run(math.nan, 4))
        sweep.run(1.0, 2, exited("FAILED", f"KeyError: {MARKUP}"))
        sweep.run(1.0, 3)
        yield sweep
    finally:
        coordinator.kill()


@pytest.fixture
def visit(page, sweep):
    return lambda path: page.goto(f"http://{sweep.coordinator.http_address}/#/{path}")


def place(page, chart, colour):
    canvas = page.locator(f"{chart} canvas")
    return wait_until(lambda: canvas.evaluate(PLACE, colour), "the colour")


def test_the_list_has_one_entry_for_it_which_leads_to_its_best_trial_and_back(page, visit, sweep):
    visit("jobs")
    expect(page.locator(".jobs a.name")).to_have_text([f"rates{MARKUP}", "by-hand"])
    expect(page.locator(".tabs a").first).to_have_text("All2")
    expect(page.locator(".jobs tbody tr").first).to_contain_text("5 of 6 trials ended · 1 running")
    page.locator(".jobs a.name").first.click()

    expect(page.locator(".winner .stat").first).to_contain_text("Eval loss1.063")
    counts = ["2 completed", "1 stopped early", "1 diverged", "1 failed", "1 running"]
    expect(page.locator(".trial-counts li")).to_have_text(counts)
    rows = page.locator(".ranking tbody tr")
    expect(rows.nth(0)).to_contain_text("1Trial 2best1.063")
    expect(rows.nth(1)).to_contain_text("2Trial 12.063")
    expect(rows.filter(has_text="Trial 5")).to_contain_text(f"KeyError: {MARKUP}")
    expect(page.locator("main img, #injected")).to_have_count(0)
    expect(page.locator("main")).not_to_contain_text("hidden-")

    page.get_by_role("link", name="Stopped early").click()
    expect(rows).to_have_count(1)
    page.get_by_role("link", name="Trial 3").click()
    expect(page.locator(".heading .badge")).to_have_text("Stopped")
    rate = json.loads(sweep.jobs[2].trial.parameters_json)["optimizer.learning_rate"]
    expect(page.locator(".trial .label").first).to_have_text(f"optimizer.learning_rate={rate}")
    page.locator(".trial a").click()
    expect(page.locator(".winner a")).to_have_text("Trial 2")
    visit(f"jobs/{sweep.id}")
    expect(page).to_have_url(re.compile(f"#/sweeps/{sweep.id}$"))


def test_a_tab_counts_what_it_lists_and_a_search_finds_a_trial_by_its_id(sweep):
    def listed(query):
        answer = json.loads(sweep.coordinator.fetch(f"/api/jobs?{query}"))
        return [row["id"] for row in answer["jobs"]], answer["counts"]

    ids, counts = listed("state=running")
    assert ids == listed("search=rates")[0] == [sweep.id]
    assert {tab: count for tab, count in counts.items() if count} == {"running": 1, "queued": 1}
    assert listed(f"search={sweep.jobs[0].id}")[0] == [sweep.jobs[0].id]
    curves = sweep.coordinator.fetch(f"/api/curves?id={sweep.jobs[0].id}&metric=other&points=4")
    assert {name: c["last"] for name, c in json.loads(curves)["curves"].items()} == {
        "loss": [4, 8, 12, 16]
    }


def test_a_trial_that_blew_up_flattens_no_chart_and_a_log_range_has_a_log_axis(page, visit, sweep):
    charts = ["[data-metric='eval/loss']", "[data-parameter='optimizer.learning_rate']"]

    def gap(chart):
        return place(page, chart, ORANGE)[1] - place(page, chart, GREEN)[1]

    visit(f"sweeps/{sweep.id}")
    assert all(gap(chart) > 0.4 for chart in charts)
    rate = json.loads(sweep.jobs[1].trial.parameters_json)["optimizer.learning_rate"]
    width = page.locator(f"{charts[1]} canvas").bounding_box()["width"]
    share = ((math.log10(rate) + 4) / 3 + 0.06) / 1.12
    x = place(page, charts[1], ORANGE)[0] * width
    assert x == pytest.approx(52 + share * (width - 60), abs=3)

    page.get_by_role("button", name="Show outliers").click()
    assert place(page, charts[0], ORANGE)[1] > 0.75
    assert abs(gap(charts[1])) < 0.05


def test_the_keyboard_and_the_pointer_highlight_one_trial_everywhere(page, visit, sweep):
    page.set_viewport_size({"width": 380, "height": 800})
    visit(f"sweeps/{sweep.id}")
    curves, tags = "[data-metric='eval/loss']", "[data-parameter='args.tag']"
    place(page, curves, GREEN)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for chart in (curves, tags):
        page.locator(f"{chart} .plot").focus()
        for _ in range(2):
            page.keyboard.press("ArrowDown")
        expect(page.locator(f"{chart} .readout")).to_contain_text("Trial 12.0625")
        expect(page.locator(".highlighted a")).to_have_text("Trial 1")
        expect(page.locator(".ring:visible")).to_have_count(len(PARAMETERS))
    page.keyboard.press("Enter")
    expect(page.locator(".byline code")).to_have_text(sweep.jobs[0].id)

    page.go_back()
    x, y = place(page, tags, ORANGE)
    box = page.locator(f"{tags} .plot").bounding_box()
    page.locator(f"{tags} .plot").click(position={"x": x * box["width"], "y": y * box["height"]})
    expect(page.locator(".byline code")).to_have_text(sweep.jobs[1].id)


def test_it_says_what_it_could_not_load_and_keeps_what_it_has(page, visit, sweep):
    page.route("**/api/curves*", lambda route: route.abort())
    visit(f"sweeps/{sweep.id}")
    expect(page.get_by_text("Could not update the curves.")).to_be_visible()
    page.route("**/api/sweep*", lambda route: route.abort())
    page.get_by_role("link", name="Completed").click()
    expect(page.locator(".ranking a.name")).to_have_text(["Trial 2", "Trial 1"])
    page.reload()
    expect(page.get_by_text("Could not load the sweep")).to_be_visible()
    page.unroute_all()
    visit("sweeps/000000000000")
    expect(page.get_by_text("No such sweep")).to_be_visible()


def test_ui_shows_a_sweep_whose_run_was_killed_as_interrupted(page, start_coordinator, tmp_path):
    coordinator = start_coordinator()
    sweep = PlayedSweep(coordinator)
    sweep.run(1.0, STEPS, saved(STEPS), exited("SUCCEEDED"))
    sweep.run(0.5, 6)
    coordinator.kill()
    (coordinator.home / "run.lock").touch()
    with Processes(tmp_path / "commands") as commands:
        page.goto(commands.serve("ui", "--home", coordinator.home).greeting()["url"])
        expect(page.locator(".jobs .badge")).to_have_text("Interrupted")
        page.locator("a.name").click()
        expect(page.locator(".winner a")).to_have_text("Trial 1")
        expect(page.locator(".ranking tr", has_text="Trial 2")).to_contain_text("Interrupted")
        place(page, "[data-metric=loss]", ORANGE)
