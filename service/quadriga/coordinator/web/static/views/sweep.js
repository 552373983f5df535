// One sweep: its best trial, its charts and its ranking.

import { onNavigate } from "../lib/address.js";
import { get, Refusal } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { couldNotLoad, empty, loading } from "../lib/parts.js";
import { poll } from "../lib/poll.js";
import { SweepCharts } from "../sweep/charts.js";
import { ranking } from "../sweep/ranking.js";
import { summary } from "../sweep/summary.js";
import { Highlight } from "../sweep/trials.js";

export function sweepView(signal, id) {
  const [top, note, middle, list] = [h("div"), h("div"), h("div"), h("div")];
  const highlight = new Highlight();
  let [sweep, charts, failure] = [null, null, null];
  const showRanking = () => fill(list, sweep && ranking(sweep, highlight.id));

  function show() {
    middle.hidden = !sweep;
    showRanking();
    const lacksCurves = sweep && failure && !charts.isCurrent(sweep);
    fill(note, lacksCurves && h("p.notice", `Could not update the curves. ${failure.message}`));
    if (!sweep) return fill(top, absence(failure));
    document.title = `${sweep.name} · Quadriga`;
    fill(top, summary(sweep));
    charts.show(sweep);
  }

  async function refresh(request) {
    try {
      sweep = await get("sweep", { id }, request);
    } catch (error) {
      if (error instanceof Refusal) sweep = null;
      throw error;
    }
    failure = null;
    if (!charts) middle.append((charts = new SweepCharts(sweep, highlight, signal)).element);
    show();
    const hasMore = await charts.refresh(sweep, request);
    show();
    return hasMore;
  }

  function fail(error) {
    failure = error;
    show();
  }

  const follow = ({ target }) => highlight.set(target.closest("[data-trial]")?.dataset.trial);
  const letGo = () => highlight.set();
  for (const type of ["pointerover", "focusin"]) list.addEventListener(type, follow);
  for (const type of ["pointerleave", "focusout"]) list.addEventListener(type, letGo);
  highlight.addEventListener("change", showRanking);
  onNavigate(show, signal);
  onNavigate(poll(signal, refresh, fail), signal);
  show();
  return h("div.sweep", top, note, middle, list);
}

function absence(failure) {
  if (!failure) return loading();
  if (!(failure instanceof Refusal)) return couldNotLoad("the sweep", failure);
  document.title = "No such sweep · Quadriga";
  return empty("No such sweep", failure.message, " ", h("a", { href: "#/jobs" }, "See all jobs"));
}
