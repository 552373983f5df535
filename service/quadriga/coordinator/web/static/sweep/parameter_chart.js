// The sweep's metric against one parameter, with a marker for each trial.

import { drawAbsence, drawGrid, MARGIN } from "../charts/lines.js";
import { metricTitle } from "../charts/metrics.js";
import { blankCanvas, onStale, placeReadout } from "../charts/plot.js";
import { clamp, labeller, ticks, valueScale } from "../charts/scales.js";
import { jobLink } from "../lib/address.js";
import { fill, h } from "../lib/dom.js";
import { themed } from "../lib/theme.js";
import { describe, drawMarker, hasValue, isLost, lookOf, reached } from "./trials.js";
import { valueAxis } from "./value_axis.js";

const POINTER_REACH = 20;
// The height of the strip for the trials that are off the axis, or ended without a value.
const STRIP = 20;
const GOLDEN_RATIO = 0.618034;

export class ParameterChart {
  #canvas = h("canvas");
  #ring = h("div.ring", { hidden: true });
  #readout = h("div.readout", { hidden: true, role: "status" });
  #sweep = null;
  #points = [];
  #isPointedAt = false;

  constructor({ parameters, metric }, index, highlight, signal) {
    const { key, is_log: isLog } = parameters[index];
    Object.assign(this, { index, highlight, parameter: parameters[index] });
    const label = `Chart of ${metricTitle(metric)} against ${key}`;
    const attributes = { tabindex: 0, role: "group", "aria-label": label };
    this.plot = h("div.plot", attributes, this.#canvas, this.#ring, this.#readout);
    const heading = h("header", h("h2", { title: key }, key), isLog && h("small", "log scale"));
    this.element = h("section.card.chart", { "data-parameter": key }, heading, this.plot);
    onStale(this.plot, signal, () => this.#draw());
    highlight.addEventListener("change", () => this.#showHighlight(), { signal });
    Object.assign(this.plot, {
      onpointermove: (event) => this.#point(this.#trialAt(event)?.id),
      onpointerleave: () => this.#point(),
      onblur: () => this.#point(),
      onclick: (event) => open(this.#trialAt(event)?.id),
      onkeydown: (event) => this.#key(event),
    });
  }

  show(sweep) {
    this.#sweep = sweep;
    this.#draw();
  }

  #draw() {
    const context = this.#sweep && blankCanvas(this.#canvas);
    if (!context) return;
    const { clientWidth: width, clientHeight: height } = this.plot;
    const frame = { context, left: MARGIN, right: width - 8, top: 8, bottom: height - 24 };
    const trials = this.#sweep.trials.filter((trial) => hasValue(trial) || isLost(trial));
    const x = (this.parameter.choices ? choiceAxis : rangeAxis)(frame, this.parameter, trials);
    const y = trialAxis(frame, trials, this.#sweep);
    const place = (trial) => ({ trial, x: x(trial.parameters[this.index], trial), y: y(trial) });
    this.#points = trials.map(place).filter((point) => Number.isFinite(point.x));
    this.#drawPoints(context);
    this.#showHighlight();
  }

  #drawPoints(context) {
    const colours = {};
    const isCrowded = this.#points.length > 100;
    for (const { trial, x, y } of this.#points.toReversed()) {
      const look = lookOf(trial);
      context.fillStyle = colours[look.colour] ??= themed(look.colour);
      context.globalAlpha = isCrowded && !trial.is_best ? 0.6 : 1;
      drawMarker(context, look, x, y, trial.is_best ? 18 : isCrowded ? 7 : 12);
    }
  }

  /** It leaves the canvas alone, since a thousand markers in each chart are slow to draw. */
  #showHighlight() {
    const point = this.#points.find(({ trial }) => trial.id === this.highlight.id);
    this.#ring.hidden = !point;
    this.#readout.hidden = !(point && this.#isPointedAt);
    if (!point) return;
    const { trial, x, y } = point;
    this.#ring.style.transform = `translate(${x}px, ${y}px)`;
    if (this.#readout.hidden) return;
    fill(this.#readout, describe(trial, this.#sweep.parameters, trial.value, reached(trial)));
    placeReadout(this.#readout, x, y);
  }

  #trialAt({ offsetX, offsetY }) {
    const distances = this.#points.map(({ x, y }) => Math.hypot(x - offsetX, y - offsetY));
    return this.#points[distances.indexOf(Math.min(POINTER_REACH, ...distances))]?.trial;
  }

  #point(id) {
    this.#isPointedAt = Boolean(id);
    this.plot.style.cursor = id ? "pointer" : "default";
    this.highlight.set(id);
    this.#showHighlight();
  }

  /** Left and right follow the parameter, and up and down the ranking. */
  #key(event) {
    if (event.key === "Enter") return open(this.highlight.id);
    const direction = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!direction || event.altKey) return;
    event.preventDefault();
    const isAlong = ["ArrowLeft", "ArrowRight"].includes(event.key);
    const points = isAlong ? this.#points.toSorted((a, b) => a.x - b.x) : this.#points;
    this.#isPointedAt = true;
    this.highlight.move(
      points.map(({ trial }) => trial),
      direction,
    );
    this.#showHighlight();
  }
}

function open(id) {
  if (id) location.hash = jobLink(id);
}

/** Draws the grid, and gives a function from a trial to its height. */
function trialAxis(frame, trials, sweep) {
  const { context, left, right, top, bottom } = frame;
  const groups = trials.map((trial) => ({ trial, values: [trial.value] }));
  const whole = valueAxis(groups, sweep, [bottom, top]);
  if (!trials.length) drawAbsence(frame, "No trial has a value yet");
  const isOn = (y, trial) => y && hasValue(trial) && y.holds(trial.value);
  if (trials.every((trial) => isOn(whole, trial))) {
    if (whole) drawGrid(frame, whole);
    return (trial) => whole(trial.value);
  }
  const isBelow = sweep.mode === "max";
  const strip = isBelow ? bottom - STRIP : top;
  const y = valueAxis(groups, sweep, isBelow ? [strip - 6, top] : [bottom, top + STRIP + 6]);
  if (y) drawGrid(frame, y);
  context.fillStyle = themed("sunken");
  context.fillRect(left, strip, right - left, STRIP);
  Object.assign(context, { fillStyle: themed("faint"), textAlign: "right" });
  context.fillText("off scale", left - 6, strip + STRIP / 2, left - 6);
  return (trial) => (isOn(y, trial) ? y(trial.value) : strip + STRIP / 2);
}

function rangeAxis(frame, { min, max, is_log: isLog, is_integer: isInteger }) {
  const width = frame.right - frame.left;
  const scale = valueScale(min, max, [width, 0], isLog, 64);
  const x = (value) => frame.right - scale(value);
  const marks = isInteger && !isLog ? ticks(min, max, width / 64, 1) : scale.ticks;
  const label = labeller(marks);
  let free = -Infinity;
  for (const value of marks) {
    frame.context.fillStyle = themed("grid");
    frame.context.fillRect(Math.round(x(value)), frame.top, 1, frame.bottom - frame.top);
    if (x(value) < free) continue;
    drawLabel(frame, label(value), x(value), Infinity);
    free = x(value) + frame.context.measureText(label(value)).width + 8;
  }
  return x;
}

/** Each choice has a column, over which its trials are spread so that all stay visible. */
function choiceAxis(frame, { choices }, trials) {
  const room = (frame.right - frame.left) / choices.length;
  const middle = (index) => frame.left + (index + 0.5) * room;
  const every = Math.ceil(40 / room);
  for (let index = 0; index < choices.length; index += every) {
    drawLabel(frame, choices[index], middle(index), every * room - 6);
    frame.context.fillStyle = themed("grid");
    frame.context.fillRect(Math.round(middle(index)), frame.top, 1, frame.bottom - frame.top);
  }
  const spread = Math.min(0.6 * room, 4 * Math.max(0, trials.length / choices.length - 1), 80);
  const offset = (number) => (((number * GOLDEN_RATIO) % 1) - 0.5) * spread;
  return (index, { number }) => middle(index ?? NaN) + offset(number);
}

function drawLabel({ context, right, bottom }, whole, x, room) {
  let text = whole;
  const widthOf = () => context.measureText(text).width;
  for (let length = Math.min(60, whole.length); length > 1 && widthOf() > room; length--) {
    text = `${whole.slice(0, length - 1)}…`;
  }
  Object.assign(context, { fillStyle: themed("faint"), textAlign: "center" });
  context.fillText(text, clamp(x, 0, right + 8 - widthOf() / 2), bottom + 14);
}
