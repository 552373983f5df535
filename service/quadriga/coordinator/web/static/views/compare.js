// Several jobs' curves overlaid, and the settings in which they differ.

import { Board } from "../charts/board.js";
import { Feed } from "../charts/feed.js";
import { swatch } from "../charts/line_chart.js";
import { metricTitle } from "../charts/metrics.js";
import { stateOf } from "../job/facts.js";
import { changed, jobLink, link, onNavigate } from "../lib/address.js";
import { get, Refusal } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { number, whole } from "../lib/format.js";
import { badge, couldNotLoad, empty, loading, table } from "../lib/parts.js";
import { Picks } from "../lib/picks.js";
import { poll } from "../lib/poll.js";

export function compareView(signal) {
  document.title = "Compare · Quadriga";
  const [actions, top, note, board] = [h("div.tools"), h("div"), h("div"), new Board(signal)];
  const [known, feeds] = [new Map(), new Map()];
  let [comparison, failure] = [null, null];

  function show() {
    const picks = new Picks("job");
    const answers = picks.ids.map((id) => known.get(id)).filter(Boolean);
    const jobs = answers
      .filter(({ refusal }) => !refusal)
      .map((job) => ({ ...job, ...comparison.jobs[job.id], data: feeds.get(job.id)?.data }));
    const drawn = jobs.filter(({ data }) => data);
    board.element.hidden = !drawn.length;
    board.showOverlaid(
      drawn.map((job) => ({ ...job, label: label(job, jobs), colour: picks.colour(job.id) })),
    );
    fill(actions, h("a.button", { href: link("jobs", { pick: picks.places }) }, "Choose jobs"));
    const rows = answers.map((answer) => jobs.find(({ id }) => id === answer.id) ?? answer);
    fill(
      top,
      !picks.ids.length && empty("No jobs chosen", "Tick some in the list of jobs."),
      rows.length && jobTable(rows, comparison.keys, picks, board.steps),
    );
    const lacking =
      (answers.length < picks.ids.length && "the jobs") ||
      (jobs.some(({ id, step }) => step && !feeds.get(id)?.isCurrent) && "the curves");
    const waiting = !drawn.length && loading();
    fill(note, lacking && (failure ? couldNotLoad(lacking, failure) : waiting));
  }

  async function refresh(request) {
    const { ids } = new Picks("job");
    const answers = await Promise.all(ids.map((id) => jobOrRefusal(id, request)));
    const jobs = answers.filter(({ refusal }) => !refusal);
    comparison = await get("comparison", { ids: jobs.map(({ id }) => id).join() }, request);
    failure = null;
    known.clear();
    for (const answer of answers) known.set(answer.id, answer);
    show();
    for (const job of jobs.filter(({ step }) => step)) {
      if (!feeds.has(job.id)) feeds.set(job.id, new Feed("curves"));
      if (await feeds.get(job.id).refresh(job, request)) show();
    }
    return jobs.some(({ id }) => feeds.get(id)?.isPartial);
  }

  function fail(error) {
    failure = error;
    show();
  }

  onNavigate(show, signal);
  onNavigate(poll(signal, refresh, fail), signal);
  show();
  return h("div", h("header.heading", h("h1", "Compare"), actions), top, note, board.element);
}

async function jobOrRefusal(id, signal) {
  try {
    return await get("job", { id }, signal);
  } catch (error) {
    if (error instanceof Refusal) return { id, refusal: error.message };
    throw error;
  }
}

/** The name, unless all share it, and what differs. Only jobs that are alike need their id. */
function label(job, jobs) {
  const hasOneName = jobs.every(({ spec }) => spec.name === job.spec.name);
  const text = ({ spec, label: settings = [] }) =>
    [(!hasOneName || !settings.length) && spec.name, ...settings].filter(Boolean).join(" ");
  const hasTwin = jobs.some((other) => other !== job && text(other) === text(job));
  return hasTwin ? `${text(job)} ${job.id}` : text(job);
}

/** The best value of a job's main metric among the steps in sight, or null. */
function best({ data, main_metric: { name, mode } }, [first, last]) {
  const curve = data?.curves[name];
  const values = (curve?.[mode === "max" ? "high" : "low"] ?? []).filter(
    (_, index) => curve.last[index] >= first && curve.first[index] <= last,
  );
  return values.length ? Math[mode](...values) : null;
}

function jobTable(answers, keys, picks, steps) {
  const jobs = answers.filter(({ spec }) => spec);
  const goals = new Set(jobs.map(({ main_metric: goal }) => JSON.stringify(goal)));
  const shared = goals.size === 1 ? jobs[0].main_metric : null;
  const bests = jobs.map((job) => best(job, steps.range)).filter((value) => value !== null);
  const winning = shared && bests.length > 1 ? Math[shared.mode](...bests) : NaN;
  const showsMain = shared?.name !== "loss";
  const cells = (job) => {
    const { id, spec, step, metrics = {}, main_metric: main, values = [] } = job;
    const own = best(job, steps.range);
    const name = h("a.name", { href: jobLink(id) }, spec.name);
    return [
      h("td", swatch(picks.colour(id)), name, h("code.muted", id)),
      h("td", badge(stateOf(job))),
      h("td.number", whole(step)),
      h("td.number", number(metrics.loss)),
      showsMain && h("td.number", number(metrics[main.name]), !shared && h("small", main.name)),
      h("td.number.best", own === winning && h("span.badge", "best"), number(own)),
      keys.map((_, index) => h("td", h("code", values[index]))),
    ];
  };
  const headings = [
    ...["Job", "State", "Step#", "Loss#"],
    ...(showsMain ? [`${shared ? metricTitle(shared.name) : "Main metric"}#`] : []),
    steps.isZoomed ? "Best in sight#" : "Best#",
    ...keys,
  ];
  const row = (job) => {
    const href = changed({ job: picks.without(job.id) });
    const known = job.spec ? cells(job) : h("td.muted", { colspan: headings.length }, job.refusal);
    return h("tr", known, h("td.number", h("a", { href }, "Remove")));
  };
  return h("div.card.compared", table([...headings, ""], answers.map(row)));
}
