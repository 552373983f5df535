// The axis of a metric over many trials, of which some may have blown up.

import { clamp, valueScale } from "../charts/scales.js";
import { param } from "../lib/address.js";
import { toggle } from "../lib/parts.js";

/** The reader's choice, or else logarithmic if the leading trial's values fall tenfold. */
export function chooseScale({ metric, mode }, curves) {
  const [leading = []] = curves;
  const isPositive = curves.every((values) => values.every((value) => value > 0));
  const fallsFar = leading.length > 1 && Math.max(...leading) >= 10 * Math.min(...leading);
  const chosen = param(`y.${metric}`);
  const isLog = chosen ? chosen === "log" : mode === "min" && isPositive && fallsFar;
  const other = { [`y.${metric}`]: isLog ? "linear" : "log" };
  return { isLog, button: toggle("Log y", isLog, other, "Logarithmic scale") };
}

/**
 * `groups` are {trial, values}. Gives a scale, or null if there is no value. The scale has `holds`,
 * which tells whether a value is on it, and puts any other value just past its nearer end.
 */
export function valueAxis(groups, { mode, isLog }, [bottom, top]) {
  const isShowable = (value) => Number.isFinite(value) && (value > 0 || !isLog);
  const all = groups
    .map(({ trial, values }) => ({ trial, values: values.filter(isShowable) }))
    .filter(({ values }) => values.length);
  if (!all.length) return null;
  const [low, high] = param("outliers") ? extent(all) : usualRange(all, mode, isLog);
  const scale = valueScale(low, high, [bottom, top], isLog);
  const y = (value) => (isShowable(value) ? clamp(scale(value), top - 1e4, bottom + 1e4) : 1e4);
  const holds = (value) => y(value) >= top && y(value) <= bottom;
  return Object.assign(y, { ticks: scale.ticks, holds });
}

function extent(groups) {
  const values = groups.flatMap((group) => group.values);
  return [Math.min(...values), Math.max(...values)];
}

/** Covers the better quarter of the trials, and each other one that is never far worse. */
function usualRange(groups, mode, isLog) {
  const sound = groups.filter(({ trial }) => trial.state !== "diverged");
  const sign = mode === "max" ? -1 : 1;
  const costs = (sound.length ? sound : groups).map(({ values }) => values.map((v) => sign * v));
  const best = Math.min(...costs.flat());
  const worsts = costs.map((own) => Math.max(...own)).sort((a, b) => a - b);
  const usual = worsts[worsts.length >> 2];
  const limit = isLog
    ? usual * Math.max(4, (usual / best) ** sign) ** sign
    : usual + Math.max(3 * (usual - best), Math.abs(usual));
  const worst = worsts.findLast((cost) => cost <= limit);
  return [sign * best, sign * worst].sort((a, b) => a - b);
}
