// What follows from a job's JSON, in which a zero or an empty list is left out.

import { whole, words } from "../lib/format.js";

export function deviceCount(attempt) {
  return attempt.placements.reduce((sum, { devices }) => sum + devices.length, 0);
}

export function secondsLeft({ spec, step = 0, steps_per_second: speed }) {
  return speed && spec.steps ? (spec.steps - step) / speed : null;
}

/** A job with `epochs` learns its total of steps when it starts. */
export function totalSteps({ spec: { steps, epochs } }) {
  return steps ? whole(steps) : `${epochs} epoch${epochs === 1 ? "" : "s"}`;
}

/** A trial that its sweep stopped, or found diverged, is a cancelled or failed job. */
export function stateOf({ state, trial }) {
  return ["stopped", "diverged"].includes(trial?.state) ? trial.state : state;
}

export function eventTitle({ kind }) {
  return kind === "non_finite" ? "Not finite" : words(kind ?? "event");
}

/** A job's settings as [key, text], with the keys that `--set` takes. */
export function settings({ args_json: args = "{}", true_float32: isTrue, ...spec }) {
  if (spec.precision === "float32" && !isTrue) delete spec.precision; // The job left it unset.
  const flat = (value, key) =>
    value?.constructor === Object
      ? Object.entries(value).flatMap(([name, item]) => flat(item, key ? `${key}.${name}` : name))
      : [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  return flat({ name: spec.name, task: spec.task, args: parsed(args), ...spec }, "");
}

/** Python writes NaN and Infinity into JSON, which a browser does not read. */
function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
