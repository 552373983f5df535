// A sweep's trials from the best on, a page at a time.

import { metricTitle } from "../charts/metrics.js";
import { jobLink, param, wholeParam } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { number, whole } from "../lib/format.js";
import { empty, pager, table, tabs } from "../lib/parts.js";
import { compareButtons, pickBox } from "../lib/picks.js";
import {
  hasValue,
  isLost,
  LOOKS,
  lookOf,
  marker,
  parameterText,
  reached,
  trialName,
} from "./trials.js";

const PAGE_SIZE = 50;
const STATES = Object.keys(LOOKS).filter((state) => state !== "best");

export const chosenState = () => STATES.find((state) => state === param("state"));

export function rankingPage(sweep) {
  const wanted = chosenState();
  const found = sweep.trials.filter(({ state }) => !wanted || state === wanted);
  const start = ((wholeParam("page") ?? 1) - 1) * PAGE_SIZE;
  const trials = found.slice(start, start + PAGE_SIZE);
  return { trials, total: found.length, page_size: PAGE_SIZE };
}

export function ranking(sweep, highlightedId) {
  const page = rankingPage(sweep);
  const choice = (state) => [state, LOOKS[state].label, h("small", whole(sweep.counts[state]))];
  const all = ["", "All", h("small", whole(sweep.trials.length))];
  const offered = STATES.filter((state) => sweep.counts[state] || state === chosenState());
  const choices = [all, ...offered.map(choice)];
  const headings = ["", "Rank#", "Trial", `${metricTitle(sweep.metric)}#`];
  const keys = sweep.parameters.map(({ key }) => `${key} `); // A key may end in "#".
  const rows = page.trials.map((trial) => row(trial, sweep, trial.id === highlightedId));
  return [
    h("div.controls", h("h2.status", "Ranking"), h("div.tools", compareButtons())),
    h("nav.tabs", { "aria-label": "States" }, tabs("state", choices, { page: null })),
    rows.length
      ? h("div.card.ranking", table([...headings, ...keys, "State"], rows))
      : empty("No trials here", "They appear as soon as there are any."),
    pager(page),
  ];
}

function row(trial, { parameters, trials }, isHighlighted) {
  const { id, state, reason } = trial;
  const setting = (parameter, index) => parameterText(parameter, trial.parameters[index]);
  const isRanked = hasValue(trial) && !isLost(trial);
  return h(
    "tr",
    { "data-trial": id, class: isHighlighted && "highlighted" },
    h("td", pickBox(id, trialName(trial))),
    h("td.number.muted", isRanked ? whole(trials.indexOf(trial) + 1) : "–"),
    h("td", marker(lookOf(trial)), h("a.name", { href: jobLink(id) }, trialName(trial))),
    h(
      "td.number",
      { class: trial.is_best && "best" },
      trial.is_best && h("span.badge", "best"),
      number(trial.value),
    ),
    parameters.map(setting).map((text) => h("td", h("code", { title: text }, text))),
    h(
      "td",
      h("span", { title: reason }, LOOKS[state].label),
      h("span.muted", reached(trial) && ` · ${reached(trial)}`),
      isLost(trial) && h("small", { title: reason }, reason),
    ),
  );
}
