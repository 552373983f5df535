// One metric of many trials over the steps. Each curve ends in the marker of its trial's state.

import { drawAbsence, drawGrid, MARGIN, prepare } from "../charts/lines.js";
import { metricTitle } from "../charts/metrics.js";
import { Plot } from "../charts/plot.js";
import { clamp, nearest } from "../charts/scales.js";
import { jobLink } from "../lib/address.js";
import { fill, h } from "../lib/dom.js";
import { whole } from "../lib/format.js";
import { themed } from "../lib/theme.js";
import { describe, drawMarker, lookOf, trialName } from "./trials.js";
import { chooseScale, valueAxis } from "./value_axis.js";

const POINTER_REACH = 24;
const LABEL_ROOM = 10;
const NO_CURVE = { first: [], last: [], mean: [], non_finite: [] };

export class TrialCurves {
  #tools = h("div.tools");
  #parameters = [];
  #lines = [];
  #drawn = null;

  /** `goal` is {metric, mode}, to which `show` adds `isLog`. */
  constructor(goal, steps, highlight, signal) {
    Object.assign(this, { goal, steps, highlight });
    const title = metricTitle(goal.metric);
    const [paint, explain] = [(frame) => this.#paint(frame), (step) => this.#explain(step)];
    this.plot = new Plot(steps, `${title} of the trials`, signal, paint, explain);
    const heading = h("header", h("h2", { title: goal.metric }, title), this.#tools);
    const attributes = { "data-metric": goal.metric };
    this.element = h("section.card.chart", attributes, heading, this.plot.element);
    highlight.addEventListener("change", () => this.plot.draw(), { signal });
    const on = (type, listener) => this.plot.element.addEventListener(type, listener);
    on("pointermove", (event) => highlight.set(this.#lineAt(event)?.trial.id));
    on("pointerleave", (event) => event.pointerType === "touch" || highlight.set());
    on("blur", () => highlight.set());
    on("keydown", (event) => this.#key(event));
  }

  /** `drawn` are {trial, data}, from the best trial on. */
  show(drawn, parameters) {
    const line = ({ trial, data }) => ({
      trial,
      ...prepare(data.curves[this.goal.metric] ?? NO_CURVE, 0),
    });
    [this.#lines, this.#parameters] = [drawn.map(line), parameters];
    const curves = this.#lines.map(({ mean }) => mean);
    const { isLog, button } = chooseScale(this.goal, curves);
    this.goal.isLog = isLog;
    fill(this.#tools, button);
    this.plot.draw();
  }

  get #isRising() {
    return this.goal.mode === "max";
  }

  #paint(frame) {
    frame.begin(MARGIN);
    const inSight = ({ trial, first, last, mean }) => ({
      trial,
      values: mean.filter((_, index) => last[index] >= frame.first && first[index] <= frame.last),
    });
    const [below, above] = this.#isRising ? [0, LABEL_ROOM] : [LABEL_ROOM, 0];
    const ends = [frame.bottom - below, frame.top + above];
    const y = valueAxis(this.#lines.map(inSight), this.goal, ends);
    this.#drawn = y && { frame, y };
    if (!y) return drawAbsence(frame, "No value in these steps");
    drawGrid(frame, y);
    frame.clip(8);
    const prominence = ({ trial }) => 2 * (trial.id === this.highlight.id) + Boolean(trial.is_best);
    const lines = this.#lines.toReversed().sort((a, b) => prominence(a) - prominence(b));
    for (const line of lines) this.#drawLine(line, prominence(line) > 0);
  }

  #drawLine({ trial, steps, mean, non_finite: nonFinite }, isProminent) {
    const { frame, y } = this.#drawn;
    const { context } = frame;
    const look = lookOf(trial);
    const points = steps.map((step, index) => [frame.x(step), y(mean[index])]);
    const usualAlpha = this.highlight.id ? 0.3 : this.#lines.length > 24 ? 0.55 : 0.75;
    context.fillStyle = context.strokeStyle = themed(look.colour);
    context.globalAlpha = isProminent ? 1 : usualAlpha;
    context.lineWidth = isProminent ? 2.6 : 1.2;
    context.lineJoin = "round";
    context.setLineDash(look.dashes ?? []);
    context.beginPath();
    for (const point of points) context.lineTo(...point);
    context.stroke();
    // A trial that has no finite value at its end is marked on the side of the worse values.
    const badStep = nonFinite.at(-1)?.[0] ?? (trial.state === "diverged" && trial.step);
    const isLost = badStep && !(steps.at(-1) > badStep) && (nonFinite.length || !points.length);
    const end = isLost ? [frame.x(badStep), this.#isRising ? 1e4 : 0] : points.at(-1);
    if (!end) return;
    const [x, height] = [end[0], clamp(end[1], frame.top, frame.bottom - 6)];
    context.globalAlpha = isProminent || !this.highlight.id ? 1 : 0.4;
    drawMarker(context, look, x, height, isProminent ? 16 : 10);
    const isNamed = this.highlight.id ? trial.id === this.highlight.id : trial.is_best;
    if (isNamed && x >= frame.left && x <= frame.right) this.#drawName(trial, x, height);
  }

  /** Beside the curve's end, on the side of the better values, where there are fewer curves. */
  #drawName(trial, x, y) {
    const { frame } = this.#drawn;
    const { context } = frame;
    const isNearStart = x < frame.left + 70;
    const height = clamp(y + (this.#isRising ? -13 : 13), 6, frame.bottom - 6);
    const place = [x + (isNearStart ? 10 : -10), height];
    context.textAlign = isNearStart ? "left" : "right";
    context.setLineDash([]);
    Object.assign(context, { strokeStyle: themed("surface"), lineWidth: 4 });
    context.strokeText(trialName(trial), ...place);
    context.fillText(trialName(trial), ...place);
  }

  #lineAt({ offsetX, offsetY }) {
    if (!this.#drawn) return null;
    const { frame, y } = this.#drawn;
    const step = frame.stepAt(offsetX);
    const distance = ({ steps, mean }) => {
      if (!steps.length) return Infinity;
      const at = clamp(step, steps[0], steps.at(-1));
      const after = steps.findIndex((other) => other >= at);
      const before = Math.max(0, after - 1);
      const share = (at - steps[before]) / (steps[after] - steps[before] || 1);
      const height = y(mean[before]) + share * (y(mean[after]) - y(mean[before]));
      return Math.hypot(frame.x(at) - offsetX, clamp(height, frame.top, frame.bottom) - offsetY);
    };
    const distances = this.#lines.map(distance);
    return this.#lines[distances.indexOf(Math.min(POINTER_REACH, ...distances))];
  }

  #key(event) {
    const { steps, highlight } = this;
    const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter" && highlight.id) location.hash = jobLink(highlight.id);
    if (!direction) return;
    event.preventDefault();
    highlight.move(
      this.#lines.map(({ trial }) => trial),
      direction,
    );
    steps.pointedAt = this.plot;
    steps.point(steps.cursor ?? steps.range[1]);
  }

  #explain(step) {
    const line = this.#lines.find(({ trial }) => trial.id === this.highlight.id) ?? this.#lines[0];
    if (!line) return null;
    const index = nearest(line.steps, step);
    const [first, last] = [line.first[index], line.last[index]];
    const where =
      first < last ? `mean of steps ${whole(first)}–${whole(last)}` : `at step ${whole(last)}`;
    return describe(line.trial, this.#parameters, line.mean[index], index >= 0 && where);
  }
}
