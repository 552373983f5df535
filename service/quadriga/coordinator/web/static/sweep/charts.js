// A sweep's charts: the curves of some of its trials, and the metric of all against each parameter.

import { Feed } from "../charts/feed.js";
import { metricTitle } from "../charts/metrics.js";
import { Steps } from "../charts/steps.js";
import { param } from "../lib/address.js";
import { Refusal } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, whole } from "../lib/format.js";
import { toggle } from "../lib/parts.js";
import { ParameterChart } from "./parameter_chart.js";
import { chosenState, rankingPage } from "./ranking.js";
import { TrialCurves } from "./trial_curves.js";
import { LOOKS, marker } from "./trials.js";

const POINTS = 200;
const MOST_RUNNING = 16;
const REQUESTS_AT_ONCE = 4;

export class SweepCharts {
  #steps = new Steps();
  #feeds = new Map();
  // The trials whose jobs were deleted.
  #gone = new Set();
  #controls = h("div.controls");
  #caption = h("div.controls");

  constructor(sweep, highlight, signal) {
    const goals = sweep.metric === "loss" ? [sweep] : [sweep, { metric: "loss", mode: "min" }];
    this.curves = goals.map(
      ({ metric, mode }) => new TrialCurves({ metric, mode }, this.#steps, highlight, signal),
    );
    this.parameters = sweep.parameters.map(
      (_, index) => new ParameterChart(sweep, index, highlight, signal),
    );
    const elements = (charts) => charts.map(({ element }) => element);
    this.element = h(
      "div",
      this.#controls,
      h("div.trial-curves", elements(this.curves)),
      this.#caption,
      h("div.parameter-charts", elements(this.parameters)),
    );
  }

  /** Whether the curves that `show` would draw have all come, for the steps in sight. */
  isCurrent(sweep) {
    return chosen(sweep).every(({ id }) => this.#gone.has(id) || this.#feeds.get(id)?.isCurrent);
  }

  show(sweep) {
    const trials = chosen(sweep);
    const drawn = trials.map((trial) => ({ trial, data: this.#feeds.get(trial.id)?.data }));
    const arrived = drawn.filter(({ data }) => data);
    this.#steps.newest = Math.max(1, ...trials.map(({ step }) => step));
    this.#showControls(sweep, trials.length);
    for (const chart of this.curves) chart.show(arrived, sweep.parameters);
    const isPlotted = ({ state }) => !param("completed") || state === "completed";
    const plotted = { ...sweep, ...this.curves[0].goal, trials: sweep.trials.filter(isPlotted) };
    for (const chart of this.parameters) chart.show(plotted);
  }

  /** Fetches the curves that have changed, and returns whether some are still a sample. */
  async refresh(sweep, signal) {
    const trials = chosen(sweep);
    const feedOf = ({ id }) => [id, this.#feeds.get(id) ?? new Feed("curves")];
    const feeds = (this.#feeds = new Map(trials.map(feedOf)));
    const more = { metric: sweep.metric, points: POINTS };
    const waiting = trials.filter(({ id }) => !this.#gone.has(id)).values();
    const fetchInTurn = async () => {
      for (const trial of waiting) {
        try {
          await feeds.get(trial.id).refresh(trial, signal, more);
        } catch (error) {
          if (!(error instanceof Refusal)) throw error;
          this.#gone.add(trial.id);
        }
      }
    };
    await Promise.all(Array.from({ length: REQUESTS_AT_ONCE }, fetchInTurn));
    return [...feeds.values()].some((feed) => feed.isPartial);
  }

  #showControls(sweep, drawnCount) {
    const steps = this.#steps;
    const total = sweep.trials.filter(hasCurve).length;
    const facts = [
      drawnCount < total
        ? `${whole(drawnCount)} of ${count(total, "trial")}, as on the ranking's page`
        : count(total, "trial"),
      `steps ${steps.range.map((step) => whole(step)).join("–")}`,
      !steps.isZoomed && "drag to zoom",
    ];
    const showsAll = Boolean(param("outliers"));
    fill(
      this.#controls,
      h("h2", "Curves"),
      h("span.status", facts.filter(Boolean).join(" · ")),
      h("button", { hidden: !steps.isZoomed, onclick: () => steps.showAll() }, "Reset zoom"),
      toggle("Show outliers", showsAll, { outliers: !showsAll && 1 }, "Fit the axes to all values"),
    );
    const isNarrowed = Boolean(param("completed"));
    const warning = [marker(LOOKS.stopped), "stopped early, so its value is from an earlier step"];
    fill(
      this.#caption,
      h("h2", `${metricTitle(sweep.metric)} against each parameter`),
      h("span.status", !isNarrowed && sweep.counts.stopped && warning),
      toggle("Completed only", isNarrowed, { completed: !isNarrowed && 1 }, "Leave out the others"),
    );
  }
}

const hasCurve = ({ step }) => step > 0;

/** The trials on the ranking's page, with the best and some that are running. */
function chosen(sweep) {
  const running = sweep.trials.filter(({ state }) => state === "running").slice(0, MOST_RUNNING);
  const wanted = new Set([...rankingPage(sweep).trials, ...(chosenState() ? [] : running)]);
  return sweep.trials.filter((trial) => (trial.is_best || wanted.has(trial)) && hasCurve(trial));
}
