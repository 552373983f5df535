// The list of jobs, and the queue.

import { deviceCount, secondsLeft, stateOf, totalSteps } from "../job/facts.js";
import { jobLink, onNavigate, param, sweepLink, wholeParam } from "../lib/address.js";
import { Answer } from "../lib/answer.js";
import { fill, h } from "../lib/dom.js";
import { count, duration, moment, number, whole, words } from "../lib/format.js";
import { badge, empty, pager, progress, searchBox, table, tabs } from "../lib/parts.js";
import { compareButtons, pickBox } from "../lib/picks.js";
import { poll } from "../lib/poll.js";
import { trialsBar, trialsEnded } from "../sweep/progress.js";

const STATES = ["running", "queued", "interrupted", "succeeded", "failed", "cancelled"];

export function jobsView(signal) {
  document.title = "Jobs · Quadriga";
  const [filters, actions, list] = [
    h("nav.tabs", { "aria-label": "States" }),
    h("div.tools"),
    h("div"),
  ];

  const state = () => (STATES.includes(param("state")) ? param("state") : null);
  const answer = new Answer("jobs", () => ({
    state: state(),
    search: param("search"),
    page: wholeParam("page"),
  }));

  // The controls follow the address at once, so that no click waits for a reply.
  function show() {
    const draw = (page) => [
      page.jobs.length ? jobTable(page.jobs) : nothingFound(state(), page),
      pager(page),
    ];
    fill(filters, answer.data && stateTabs(answer.data));
    fill(actions, compareButtons());
    fill(list, answer.show("the jobs", draw));
  }

  const refresh = (request) => answer.refresh(request).then(show);
  onNavigate(show, signal);
  onNavigate(poll(signal, refresh, show), signal);
  show();
  const search = searchBox("Search by name, id or task", signal);
  return h("div", h("header.heading", h("h1", "Jobs"), actions, search), filters, list);
}

function stateTabs({ counts, all_count: all }) {
  const isShown = (state) => state !== "interrupted" || counts[state] || param("state") === state;
  const shown = STATES.filter(isShown);
  const choices = shown.map((state) => [state, words(state), h("small", whole(counts[state]))]);
  return tabs("state", [["", "All", h("small", whole(all))], ...choices], { page: null });
}

function nothingFound(state, { total }) {
  if (total) return empty("This page is past the end", "Go back to an earlier one.");
  if (param("search")) return empty("No job matches", "Every word must be in a name, id or task.");
  if (state) return empty(`No ${state} jobs`, "They appear here as soon as there are any.");
  return empty("No jobs yet", "Queue one with ", h("code", "quadriga submit job.yaml"), ".");
}

function jobTable(jobs) {
  const headings = ["", "Job", "State", "Progress", "Loss#", "Main metric#", "Submitted#"];
  const row = (job) => (job.is_sweep ? sweepRow(job) : jobRow(job));
  return h("div.card.jobs", table(headings, jobs.map(row)));
}

function jobRow(job) {
  const [main, trial] = [job.main_metric.name, job.trial];
  return h(
    "tr",
    h("td", pickBox(job.id, [job.spec.name, ...job.label].join(" "))),
    h(
      "td",
      h("a.name", { href: jobLink(job.id) }, job.spec.name),
      trial && h("a.kind", { href: sweepLink(trial.sweep_id) }, `Trial ${trial.number}`),
      job.label.map((setting) => [" ", h("code.label", setting)]),
      h("small", h("code", job.id), job.user && ` · ${job.user}`),
    ),
    h("td", badge(stateOf(job))),
    h("td", standing(job)),
    h("td.number", number(job.metrics.loss)),
    h("td.number", number(job.metrics[main]), main in job.metrics && h("small", main)),
    h("td.number.muted", moment(job.create_time)),
  );
}

function sweepRow(sweep) {
  const { id, user, counts, best_value: best } = sweep;
  const running = counts.running && ` · ${whole(counts.running)} running`;
  return h(
    "tr",
    h("td"),
    h(
      "td",
      h("a.name", { href: sweepLink(id) }, sweep.name),
      h("span.kind", "Sweep"),
      h("small", h("code", id), user && ` · ${user}`),
    ),
    h("td", badge(sweep.state)),
    h("td", trialsBar(sweep), h("small", trialsEnded(sweep), running)),
    h("td.number", number(null)),
    h("td.number", number(best), best !== null && h("small", `best ${sweep.metric}`)),
    h("td.number.muted", moment(sweep.create_time)),
  );
}

function standing(job) {
  if (job.state === "queued") {
    return [h("b", `Place ${whole(job.queue_position)} in line`), h("small", job.wait_reason)];
  }
  const facts = [`${whole(job.step)} of ${totalSteps(job)}`];
  if (job.state === "succeeded" && job.step < job.spec.steps) facts.push("stopped early");
  if (job.state === "running") facts.push(count(deviceCount(job.attempts[0]), "device"));
  if (secondsLeft(job)) facts.push(`${duration(secondsLeft(job))} left`);
  return [progress(job), h("small", facts.join(" · "))];
}
