// One job: its standing, and a tab each for its curves, timeline, log and settings.

import { onNavigate, param, sweepLink } from "../lib/address.js";
import { connection, get, Refusal } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { couldNotLoad, empty, loading, table, tabs } from "../lib/parts.js";
import { poll } from "../lib/poll.js";
import { curvesTab } from "../job/curves.js";
import { settings } from "../job/facts.js";
import { logTab } from "../job/log.js";
import { summary } from "../job/summary.js";
import { timeline } from "../job/timeline.js";

/** The parameters that change what a tab asks for. */
const query = () => String(["from", "to", "layers"].map(param));

export function jobView(signal, id) {
  const [top, menu] = [h("div"), h("nav.tabs", { "aria-label": "Parts of the job" })];
  // Each has an element. One that needs only the job has a `draw(job)`, and the others have an
  // `isEmpty()` and a `refresh(job, signal)` that returns true if there is more to fetch.
  const panels = new Map([
    ["curves", curvesTab(signal)],
    ["timeline", drawnFrom(timeline)],
    ["logs", logTab(signal)],
    ["settings", drawnFrom(settingsTable)],
  ]);
  const note = h("div");
  const body = h(
    "div",
    { hidden: true },
    menu,
    note,
    [...panels.values()].map((one) => one.element),
  );
  // For each tab, the job and the query for which it last loaded.
  const loaded = new Map();
  let [job, failure] = [null, null];
  const openTab = () => (panels.has(param("tab")) ? param("tab") : "curves");

  // It needs no reply, so tabs open at once, and also when the coordinator is away.
  function show() {
    body.hidden = !job;
    if (!job) return fill(top, failure ? couldNotLoad("the job", failure) : loading());
    document.title = `${job.spec.name} · Quadriga`;
    fill(top, summary(job));
    fill(menu, tabs("tab", tabChoices(job)));
    showPanel(openTab(), panels.get(openTab()));
  }

  function showPanel(name, panel) {
    panel.draw?.(job);
    const last = loaded.get(name);
    const isBehind = panel.refresh && (last?.job !== job || last.query !== query());
    const hasFailed = Boolean(failure && isBehind);
    // An empty tab would claim that there is nothing, and not that nothing has come.
    const isWithheld = hasFailed && panel.isEmpty();
    for (const one of panels.values()) one.element.hidden = one !== panel || isWithheld;
    const what = `the ${name}`;
    if (isWithheld) fill(note, couldNotLoad(what, failure));
    else fill(note, hasFailed && h("p.notice", `Could not update ${what}. ${failure.message}`));
  }

  async function refresh(request) {
    const answer = await get("job", { id }, request);
    if (answer.is_sweep) return location.replace(sweepLink(id));
    job = answer;
    failure = null;
    show();
    // When the run ends, this is the last chance for the other tabs too.
    const names = connection.reopenCommand ? [...panels.keys()] : [openTab()];
    const haveMore = await Promise.all(names.map((name) => load(name, request)));
    return haveMore.some(Boolean);
  }

  async function load(name, request) {
    const [panel, asked] = [panels.get(name), query()];
    if (!panel.refresh) return false;
    const hasMore = await panel.refresh(job, request);
    loaded.set(name, { job, query: asked });
    show();
    return hasMore;
  }

  function fail(error) {
    failure = error;
    if (!(error instanceof Refusal)) return show();
    document.title = "No such job · Quadriga";
    [job, body.hidden] = [null, true];
    const all = h("a", { href: "#/jobs" }, "See all jobs");
    fill(top, empty("No such job", error.message, " ", all));
  }

  onNavigate(show, signal);
  onNavigate(poll(signal, refresh, fail), signal);
  show();
  return h("div", top, body);
}

function tabChoices(job) {
  const events = job.events && h("small", count(job.events.length, "event"));
  return [
    ["curves", "Curves"],
    ["timeline", "Timeline", events],
    ["logs", "Logs"],
    ["settings", "Settings"],
  ];
}

function drawnFrom(draw) {
  const element = h("div");
  return { element, draw: (job) => fill(element, draw(job)) };
}

function settingsTable(job) {
  const row = ([key, text]) => h("tr", h("td", h("code", key)), h("td", h("code", text)));
  return h("div.card.settings", table(["Key", "Value"], settings(job.spec).map(row)));
}
