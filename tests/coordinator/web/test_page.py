"""The page in real Chromium, on a real coordinator. Any error in its console fails a test."""

import math
import re

import pytest

from quadriga.v1.trainer_pb2 import TrainerEvent
from tests.support.service.coordinator_process import PlayedAgent
from tests.support.service.media import media, png
from tests.support.service.secured import JOB, SecuredCoordinator, make_credentials
from tests.support.service.trainer_events import exited, log, saved, steps
from tests.support.service.web_page import MARKUP, SET_HIDDEN, drag, point_at, start

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed.").expect
pytestmark = pytest.mark.slow

DASH = "\N{EN DASH}"
LOSS = "[data-metric=loss]"
RED = [207, 42, 60]
HAS_PIXEL = """(canvas, [r, g, b]) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.some((_, i) => !(i % 4) && data[i] === r && data[i + 1] === g && data[i + 2] === b);
}"""


def test_markup_in_anything_that_a_user_names_stays_text(page, visit, coordinator):
    agent = PlayedAgent(coordinator, f"worker{MARKUP}", hostname=MARKUP, confinement_gap=MARKUP)
    job = start(coordinator, agent, name=MARKUP, env={"NOTE": MARKUP})
    values = {"loss": 1, "grad_norm": 1, f"grad_norm/{MARKUP}": 1, MARKUP: 1, "__proto__": 1}
    event = TrainerEvent(job_event={"kind": "JOB_EVENT_KIND_WARNING", "message": f"event{MARKUP}"})
    agent.say(job, steps(1, 5, lambda _: values), event, log(f"line{MARKUP}"))

    def check(path, selector, text):
        visit(path)
        expect(page.locator(selector).filter(has_text=text).first).to_be_visible()
        expect(page.locator("main img, #injected")).to_have_count(0)

    check("jobs", "a.name", MARKUP)
    check("workers", ".label", f"test=worker{MARKUP}")
    page.get_by_text("Cannot confine jobs").click()
    check("workers", ".confinement small", MARKUP)
    check(f"compare?job={job.id}", ".chart h2", MARKUP)
    check(f"jobs/{job.id}", ".chart h2", "__proto__")
    point_at(page, page.locator(".heat-map"), 0.9)
    check(f"jobs/{job.id}", ".heat-map .readout", MARKUP)
    check(f"jobs/{job.id}?tab=logs", ".line", f"line{MARKUP}")
    check(f"jobs/{job.id}?tab=settings", ".settings td", MARKUP)
    agent.say(job, exited("FAILED", f"error{MARKUP}"))
    check(f"jobs/{job.id}?tab=timeline", ".attempts p", f"error{MARKUP}")
    check(f"jobs/{job.id}?tab=timeline", "td", f"event{MARKUP}")
    check(f"jobs/{job.id}?tab=timeline", ".failure", f"error{MARKUP}")
    assert page.title() == f"{MARKUP} · Quadriga"


def test_a_spike_and_a_nan_show_and_dragging_leads_to_their_steps(page, visit, coordinator, agent):
    def values(step):
        loss = {2000: 50.0, 3000: math.nan}.get(step, 1.0)
        return {"loss": loss, "learning_rate": 0.1, "grad_norm": loss, "grad_norm/head": loss}

    job = start(coordinator, agent)
    agent.say(job, steps(1, 4000, values))
    visit(f"jobs/{job.id}")
    chart, status = page.locator(LOSS), page.locator(".board .status")
    expect(status).to_contain_text(f"Steps 1{DASH}4,000 · mean and range of every 8")
    expect(page.locator(".heat-map")).to_be_visible()
    for selector, is_red in {LOSS: True, ".heat-map": True, "[data-metric^=learn]": False}.items():
        assert page.locator(f"{selector} canvas").evaluate(HAS_PIXEL, RED) == is_red
    point_at(page, chart, 0.75)
    expect(chart.locator(".readout")).to_contain_text("not finite: 1 step from 3,000")

    drag(page, chart, 0.49, 0.51)
    expect(status).to_contain_text("every step")
    first, last = map(int, re.search(r"from=(\d+)&to=(\d+)", page.url).groups())
    point_at(page, chart, (2000.5 - first) / (last - first + 1))
    expect(chart.locator(".readout")).to_have_text("train50.0000step 2,000")

    agent.say(job, steps(4001, 4100, values))
    expect(page.locator(".stats")).to_contain_text("4,100")
    expect(status).to_contain_text(f"Steps {first:,}{DASH}{last:,}")
    page.go_back()
    expect(status).to_contain_text(f"Steps 1{DASH}4,100")


def test_skipped_and_lost_steps_show(page, visit, coordinator, agent):
    job = start(coordinator, agent)
    agent.say(job, steps(1, 4), saved(4), steps(5, 6, lambda _: {"loss": 1, "skipped": 1}))
    visit(f"jobs/{job.id}")
    expect(page.locator(".stats")).to_contain_text("of 100,000 · 2 skipped")
    agent.say(job, exited("FAILED", "It broke."))
    expect(page.locator("p.notice")).to_contain_text("No checkpoint holds steps 5 to 6. Attempt 1")


def test_a_job_that_stopped_early_says_why(page, visit, coordinator, agent):
    job, why = start(coordinator, agent), "eval/loss has not fallen below 0.5."
    event = {"kind": "JOB_EVENT_KIND_STOPPED_EARLY", "step": 4, "message": why}
    agent.say(job, steps(1, 4), saved(4), TrainerEvent(job_event=event), exited("SUCCEEDED"))
    visit(f"jobs/{job.id}")
    expect(page.locator("p.notice")).to_have_text(f"Stopped early. {why}")


def test_the_keyboard_reads_and_zooms_and_a_link_keeps_the_view(page, visit, coordinator, agent):
    job = start(coordinator, agent)
    agent.say(job, steps(1, 80, lambda step: {"loss": step}))
    visit(f"jobs/{job.id}")
    page.locator(f"{LOSS} .plot").press("ArrowLeft")
    expect(page.locator(f"{LOSS} .readout")).to_have_text("train79.0000step 79")
    page.keyboard.press("+")
    page.get_by_role("button", name="Log y").click()
    page.get_by_label("Smoothing").fill("0.5")
    expect(page).to_have_url(re.compile("smooth=0.5"))
    page.get_by_role("button", name="Theme").dblclick()
    page.reload()
    expect(page.locator(".board .status")).to_contain_text(f"Steps 40{DASH}80")
    expect(page.get_by_role("button", name="Log y")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.locator(f"{LOSS} .plot").press("ArrowLeft")
    expect(page.locator(f"{LOSS} .readout")).to_contain_text("smoothed 78.00")


def test_any_values_can_be_drawn_and_read_on_both_scales(page, visit, coordinator, agent):
    def values(step):
        extremes = {"huge": 1.7e308 * (-1) ** step, "tiny": 5e-324 * step, "negative": -step}
        return {"loss": math.nan, "grad_norm": 0, "grad_norm/dead": 0} | extremes

    job = start(coordinator, agent)
    agent.say(job, steps(1, 2, values))
    read = {"loss": "not finite", "grad_norm": "train0", "huge": "1.7000e308", "negative": "-2.0"}
    for scale in ("linear", "log"):
        visit(f"jobs/{job.id}?" + "&".join(f"y.{name}={scale}" for name in values(1)))
        for name, text in (read | {"tiny": "e-324"}).items():
            chart = page.locator(f"[data-metric={name}]")
            point_at(page, chart, 0.75)
            expect(chart.locator(".readout")).to_contain_text(text)


def test_the_log_follows_its_end_until_the_reader_scrolls_away(page, visit, coordinator, agent):
    job = start(coordinator, agent)
    agent.say(job, *(log(f"line {number}.") for number in range(1, 1101)))
    visit(f"jobs/{job.id}?tab=logs")
    expect(page.get_by_text("line 1100.")).to_be_in_viewport()
    agent.say(job, log("\x1b[31mfollowed\x1b[0m"))
    expect(page.get_by_text("followed", exact=True)).to_be_in_viewport()

    page.get_by_role("button", name="Show earlier lines").click()
    expect(page.locator(".line")).to_have_count(1101)
    page.get_by_text("line 101.").select_text()
    agent.say(job, log("unseen"))
    expect(page.get_by_text("unseen")).to_be_attached()
    expect(page.get_by_text("line 101.")).to_be_in_viewport()
    assert page.evaluate("getSelection().toString()") == "line 101."

    page.keyboard.press("/")
    page.keyboard.type("LINE 7.")
    expect(page.locator(".line:visible")).to_have_text(["line 7."])


def test_jobs_are_found_picked_and_overlaid(page, visit, coordinator, agent):
    for seed in (1, 2):
        job = start(coordinator, agent, name=f"overlaid-{seed}", seed=seed)
        agent.say(job, steps(1, 10, lambda _, seed=seed: {"loss": seed}))
    visit("jobs")
    page.get_by_role("searchbox").fill("overlaid")
    expect(page.locator("a.name")).to_have_text(["overlaid-2", "overlaid-1"])
    page.get_by_label("Compare overlaid-1").check()
    page.get_by_label("Compare overlaid-2").check()
    page.get_by_role("link", name="Compare 2 jobs").click()
    expect(page.locator(".compared th").nth(5)).to_have_text("seed")
    point_at(page, page.locator(LOSS), 0.5)
    expect(page.locator(".readout p")).to_have_text(["overlaid-11.00000", "overlaid-22.00000"])
    page.goto(f"{page.url}&job=gone")
    expect(page.locator(".compared")).to_contain_text("There is no job 'gone'.")


def test_no_view_is_wider_than_a_phone(page, visit, coordinator, agent):
    job = start(coordinator, agent, name="w" * 60)
    values = {"loss": 1, "m" * 90: 1, "grad_norm": 1, f"grad_norm/{'l' * 90}": 1}
    agent.say(job, steps(1, 9, lambda _: values), saved(9), log("x" * 500))
    page.set_viewport_size({"width": 360, "height": 700})
    views = {"jobs": ".jobs", "workers": ".workers", f"compare?job={job.id}": LOSS}
    tabs = {"curves": ".heat-map", "timeline": ".uses", "logs": ".line", "settings": ".settings"}
    for path, part in (views | {f"jobs/{job.id}?tab={tab}": tabs[tab] for tab in tabs}).items():
        visit(path)
        expect(page.locator(part)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_a_hidden_tab_asks_for_nothing(page, visit):
    page.clock.install()
    visit("jobs/none")
    expect(page.get_by_text("No such job")).to_be_visible()
    page.evaluate(
        "() => { const real = fetch; asked = 0; fetch = (...a) => (asked++, real(...a)) }"
    )
    page.evaluate(SET_HIDDEN, True)
    asked = page.evaluate("asked")
    page.clock.run_for(60_000)
    assert page.evaluate("asked") == asked
    page.evaluate(SET_HIDDEN, False)
    assert page.evaluate("asked") > asked


def test_the_page_outlasts_its_coordinator_and_says_so(page, start_coordinator):
    coordinator = start_coordinator()
    page.goto(f"http://{coordinator.http_address}/")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    coordinator.submit(name="kept")
    expect(page.locator(".jobs")).to_contain_text("Place 1 in lineNo worker has joined.")
    coordinator.kill()
    expect(page.locator("#outage")).to_contain_text("The coordinator is not answering. Showing")
    expect(page.locator("a.name")).to_have_text("kept")
    start_coordinator("--http", coordinator.http_address)
    expect(page.locator("#outage")).to_be_hidden()


def test_a_secured_page_takes_a_pasted_token_until_it_is_revoked(page, tmp_path):
    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    with SecuredCoordinator(make_credentials(tmp_path / "keys"), tmp_path / "home") as secured:
        token, urls = secured.new_token("reader", "viewer"), []
        page.on("request", lambda request: urls.append(request.url))
        agent = secured.played_agent("host", secured.first_token("worker"))
        job = agent.start(secured.admin.submit(JOB | {"name": "private"}))
        agent.say(job, media(1, "eval/samples", png()), steps(1, 1))
        page.goto(job.page_url())
        sign_in(secured.first_token("worker"))
        expect(page.get_by_role("alert")).to_contain_text("has the role worker")
        sign_in(f" {token} ")
        expect(page.locator("h1")).to_have_text("private")
        page.reload()
        expect(page.locator("h1")).to_have_text("private")
        expect(page.get_by_alt_text("eval/samples at step 1")).to_be_visible()
        assert secured.get(f"/api/media/file?id={job.id}&name=eval/samples&step=1")[0] == 401
        assert token not in str([*urls, page.url, page.context.storage_state()])
        secured.revoke(token)
        expect(page.get_by_role("alert")).to_contain_text("revoked")
        expect(page.get_by_text("private")).to_have_count(0)
