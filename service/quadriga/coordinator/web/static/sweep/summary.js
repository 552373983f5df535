// The top of a sweep's page: its best trial, and how far it has come.

import { metricTitle } from "../charts/metrics.js";
import { jobLink } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { duration, moment, number, whole } from "../lib/format.js";
import { badge, stat } from "../lib/parts.js";
import { stateCounts, trialsBar, trialsEnded } from "./progress.js";
import { LOOKS, marker, parameterText, trialName } from "./trials.js";

const METHODS = { bayes: "Bayesian search", random: "random search", grid: "grid search" };

export function summary(sweep) {
  const facts = [
    sweep.task,
    METHODS[sweep.method],
    `${sweep.mode === "max" ? "maximizes" : "minimizes"} ${sweep.metric}`,
    `submitted ${moment(sweep.create_time)}${sweep.user ? ` by ${sweep.user}` : ""}`,
  ];
  return [
    h("header.heading", h("h1", sweep.name), h("span.kind", "Sweep"), badge(sweep.state)),
    h("p.byline", h("code", sweep.id), ` · ${facts.filter(Boolean).join(" · ")}`),
    h("div", notice(sweep)),
    h("div.sweep-standing", best(sweep), progress(sweep)),
  ];
}

function notice({ state, error }) {
  if (error) return h("div.notice.failure", h("pre", { tabindex: 0 }, error.trim()));
  const advice = ["The same ", h("code", "quadriga run"), " continues it."];
  return state === "interrupted" && h("p.notice", h("b", "Its run was interrupted. "), advice);
}

function best({ trials, parameters, metric, end_time: endTime }) {
  const trial = trials.find(({ is_best: isBest }) => isBest);
  const title = h("span", endTime ? "Best" : "Best so far");
  if (!trial) {
    const none = endTime ? "No trial completed." : "No trial has completed yet.";
    return h("section.card.winner", h("h2", title), h("p.muted", none));
  }
  const setting = (parameter, index) =>
    stat(parameter.key, parameterText(parameter, trial.parameters[index]));
  const name = h("a", { href: jobLink(trial.id) }, trialName(trial));
  return h(
    "section.card.winner",
    h("h2", marker(LOOKS.best), title, ": ", name, h("code.muted", trial.id)),
    h(
      "dl.stats",
      stat(metricTitle(metric), number(trial.value), trial.step && `at step ${whole(trial.step)}`),
      parameters.map(setting),
    ),
  );
}

function progress(sweep) {
  const entry = ([state, count]) =>
    h("li", marker(LOOKS[state]), h("b", whole(count)), ` ${LOOKS[state].label.toLowerCase()}`);
  const took = sweep.end_time && `took ${duration(sweep.end_time - sweep.create_time)}`;
  return h(
    "section.card.trial-counts",
    h("h2", trialsEnded(sweep), h("small", took)),
    trialsBar(sweep),
    h("ul", stateCounts(sweep).map(entry)),
  );
}
