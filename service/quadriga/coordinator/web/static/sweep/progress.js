// How far a sweep has come, on its page and in the list of jobs.

import { h } from "../lib/dom.js";
import { count, whole } from "../lib/format.js";
import { LOOKS } from "./trials.js";

const UNDER_WAY = ["running", "queued", "interrupted"];

/** [state, count] for each state that a trial is in. */
export function stateCounts({ counts }) {
  return Object.keys(LOOKS)
    .filter((state) => counts[state])
    .map((state) => [state, counts[state]]);
}

export function trialsEnded(sweep) {
  const ended = stateCounts(sweep).filter(([state]) => !UNDER_WAY.includes(state));
  const amount = ended.reduce((sum, [, part]) => sum + part, 0);
  return `${whole(amount)} of ${count(sweep.total_trials, "trial")} ended`;
}

export function trialsBar(sweep) {
  const part = ([state, amount]) => {
    const width = `${(100 * amount) / sweep.total_trials}%`;
    return h("div", { style: { width, background: `var(--${LOOKS[state].colour})` } });
  };
  return h("div.progress.parts", stateCounts(sweep).map(part));
}
