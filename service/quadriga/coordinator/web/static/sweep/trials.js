// How a trial is named and marked, and which one the reader points at.

import { h } from "../lib/dom.js";
import { number, whole } from "../lib/format.js";

// More parameters than this would not fit in a chart's read-out.
const MOST_DESCRIBED = 8;

// Each shape fills a square of 12 pixels, in a canvas and as a clip path alike.
const circle = (r) => `M${6 - r} 6a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0Z`;
const DOT = circle(4.2);
const RING = circle(4.4) + circle(2.9);
const SQUARE = "M2.5 2.5h7v7h-7Z";
const DIAMOND = "M6 .8L11.2 6 6 11.2 .8 6Z";
const TRIANGLE = "M6 1L11.2 10.4H.8Z";
const CROSS =
  "M2.6 1.2L6 4.6 9.4 1.2 10.8 2.6 7.4 6 10.8 9.4 9.4 10.8 6 7.4 2.6 10.8 1.2 9.4 4.6 6 1.2 2.6Z";
const STAR = "M6 0L7.7 3.9 12 4.4 8.8 7.2 9.7 11.4 6 9.2 2.3 11.4 3.2 7.2 0 4.4 4.3 3.9Z";

/** By state, in the order of the legend. The shapes tell them apart without their colours. */
export const LOOKS = {
  best: { label: "Best", colour: "series-1", shape: STAR },
  completed: { label: "Completed", colour: "series-2", shape: DOT },
  stopped: { label: "Stopped early", colour: "faint", shape: RING },
  diverged: { label: "Diverged", colour: "series-3", shape: TRIANGLE, dashes: [5, 3] },
  failed: { label: "Failed", colour: "bad", shape: CROSS, dashes: [2, 3] },
  cancelled: { label: "Cancelled", colour: "faint", shape: SQUARE },
  running: { label: "Running", colour: "series-0", shape: DIAMOND },
  queued: { label: "Queued", colour: "warn", shape: SQUARE },
  interrupted: { label: "Interrupted", colour: "warn", shape: SQUARE },
};
const PATHS = new Map(Object.values(LOOKS).map(({ shape }) => [shape, new Path2D(shape)]));

export const lookOf = (trial) => LOOKS[trial.is_best ? "best" : trial.state];
export const trialName = (trial) => `Trial ${trial.number}`;
export const hasValue = (trial) => Number.isFinite(trial.value);

export function marker({ colour, shape }) {
  const style = { background: `var(--${colour})`, clipPath: `path(evenodd, "${shape}")` };
  return h("i.marker", { style });
}

export function drawMarker(context, { shape }, x, y, size) {
  context.save();
  context.translate(x - size / 2, y - size / 2);
  context.scale(size / 12, size / 12);
  context.fill(PATHS.get(shape), "evenodd");
  context.restore();
}

/** A trial has a number for each range, and an index for each list of choices. */
export function parameterText({ choices }, value) {
  if (choices) return choices[value] ?? "–";
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(6)));
}

/** A chart's read-out: the trial, one of its values, and its parameters. */
export function describe(trial, parameters, value, note) {
  const setting = (parameter, index) =>
    h("p.setting", h("span", parameter.key), parameterText(parameter, trial.parameters[index]));
  return [
    h("p", marker(lookOf(trial)), h("span", trialName(trial)), h("b", number(value, 5))),
    h("small", [LOOKS[trial.state].label, note].filter(Boolean).join(" · ")),
    h("div", parameters.slice(0, MOST_DESCRIBED).map(setting)),
  ];
}

/** How far a trial came, unless it has completed. */
export function reached({ state, step, steps }) {
  const total = steps ? ` of ${whole(steps)}` : "";
  return state !== "completed" && step && `step ${whole(step)}${total}`;
}

export const isLost = ({ state }) => ["diverged", "failed"].includes(state);

/** The trial that all charts and the ranking highlight. Fires "change". */
export class Highlight extends EventTarget {
  id = null;

  set(id = null) {
    if (id === this.id) return;
    this.id = id;
    this.dispatchEvent(new Event("change"));
  }

  /** Goes on to a neighbour among `trials`, or starts at the first. */
  move(trials, direction) {
    const index = trials.findIndex(({ id }) => id === this.id);
    this.set(trials[index < 0 ? 0 : index + direction]?.id ?? this.id);
  }
}
