// Draws curves. A point may stand for many steps: then the line is their mean, and the band around
// it reaches their lowest and highest value.

import { themed } from "../lib/theme.js";
import { labeller, valueScale } from "./scales.js";

export const MARGIN = 52;
const DOT_SPACING = 14;

/** Adds `steps`, where each point is drawn, and `smooth`. */
export function prepare(curve, smoothing) {
  let [total, weight] = [0, 0];
  // An exponential average, without the pull towards its first value.
  const smooth = curve.mean.map((value) => {
    total = total * smoothing + value * (1 - smoothing);
    weight = weight * smoothing + (1 - smoothing);
    return total / weight;
  });
  const steps = curve.first.map((first, index) => (first + curve.last[index]) / 2);
  return { ...curve, steps, smooth };
}

/** `lines` are prepared curves with a `colour`, and `marks` have a `step`. */
export function drawLines(frame, lines, marks, { isLog, trimsOutliers }) {
  const { context } = frame;
  frame.begin(MARGIN);
  const [low, high] = valueRange(frame, lines, isLog, trimsOutliers);
  const y = low <= high && valueScale(low, high, [frame.bottom, frame.top], isLog);
  if (y) drawGrid(frame, y);
  else drawAbsence(frame, isLog ? "No positive value in these steps" : "No value in these steps");
  frame.clip(4);
  for (const { step, isRestart, isFork } of marks) {
    // An event gets no line, which would cover the very spike that it is about.
    if (isFork) drawBranch(frame, step);
    else if (isRestart) drawRule(frame, step, themed("faint"), [3, 3]);
    else drawPointer(frame, step, themed("warn"));
  }
  context.lineJoin = "round";
  if (y) {
    // Far outside, but finite: a value that the scale lacks leaves by the edge.
    const edged = (value) => Math.max(-1e4, Math.min(1e4, isLog && value <= 0 ? 1e4 : y(value)));
    for (const line of lines) drawBand(frame, line, edged);
    for (const line of lines) drawLine(frame, line, edged);
  }
  const red = themed("bad");
  for (const [step] of lines.flatMap((line) => line.non_finite)) {
    drawRule(frame, step, red, []);
    drawPointer(frame, step, red);
  }
}

function valueRange(frame, lines, isLog, trimsOutliers) {
  let [low, high] = [Infinity, -Infinity];
  for (const line of lines) {
    const isInSight = (_, index) =>
      line.last[index] >= frame.first && line.first[index] <= frame.last;
    const values = [line.low, line.high]
      .flatMap((column) => column.filter(isInSight))
      .filter((value) => !isLog || value > 0)
      .sort((a, b) => a - b);
    const trimmed = trimsOutliers ? Math.floor(values.length * 0.04) : 0;
    low = Math.min(low, values[trimmed >> 2] ?? low);
    high = Math.max(high, values.at(-1 - trimmed) ?? high);
  }
  return [low, high];
}

export function drawGrid({ context, left, right }, y) {
  const label = labeller(y.ticks);
  context.textAlign = "right";
  for (const value of y.ticks) {
    context.fillStyle = themed("grid");
    context.fillRect(left, Math.round(y(value)), right - left, 1);
    context.fillStyle = themed("faint");
    context.fillText(label(value), left - 8, y(value), left - 8);
  }
}

export function drawAbsence({ context, left, right, bottom }, sentence) {
  context.fillText(sentence, (left + right) / 2, bottom / 2);
}

function drawBand(frame, line, y) {
  const { context } = frame;
  context.beginPath();
  line.steps.forEach((step, index) => context.lineTo(frame.x(step), y(line.high[index])));
  for (let index = line.steps.length - 1; index >= 0; index--) {
    context.lineTo(frame.x(line.steps[index]), y(line.low[index]));
  }
  context.fillStyle = context.strokeStyle = themed(line.colour);
  context.lineWidth = 1;
  context.globalAlpha = 0.14;
  context.fill();
  // The outline keeps a spike visible when it is narrower than a pixel.
  context.globalAlpha = 0.35;
  context.stroke();
  context.globalAlpha = 1;
}

function drawLine(frame, line, y) {
  const { context } = frame;
  const points = line.steps.map((step, index) => [frame.x(step), y(line.smooth[index])]);
  context.fillStyle = context.strokeStyle = themed(line.colour);
  context.lineWidth = 1.5;
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
  const room = (frame.right - frame.left) / points.length;
  if (room < (line.isEvaluation ? DOT_SPACING / 2 : DOT_SPACING)) return;
  for (const point of points) {
    context.beginPath();
    context.arc(...point, line.isEvaluation ? 3.2 : 2.2, 0, 2 * Math.PI);
    context.fill();
  }
}

/** A labelled line between the last step of the parent and the first of the fork. */
function drawBranch(frame, step) {
  const { context } = frame;
  const x = frame.x(step + 0.5);
  if (x < frame.left || x > frame.right) return;
  drawRule(frame, step + 0.5, themed("accent"), [6, 3]);
  const isNearEnd = x > frame.right - 40;
  context.fillStyle = themed("accent");
  context.textAlign = isNearEnd ? "right" : "left";
  context.fillText("fork", x + (isNearEnd ? -4 : 4), frame.top + 5);
}

function drawRule(frame, step, colour, dashes) {
  const { context } = frame;
  const x = Math.round(frame.x(step)) + 0.5;
  context.save();
  Object.assign(context, { strokeStyle: colour, lineWidth: 1, globalAlpha: 0.6 });
  context.setLineDash(dashes);
  context.beginPath();
  context.moveTo(x, frame.top);
  context.lineTo(x, frame.bottom);
  context.stroke();
  context.restore();
}

function drawPointer(frame, step, colour) {
  const { context } = frame;
  const x = Math.round(frame.x(step)) + 0.5;
  context.fillStyle = colour;
  context.beginPath();
  context.moveTo(x - 4.5, 1);
  context.lineTo(x + 4.5, 1);
  context.lineTo(x, frame.top + 1);
  context.fill();
}
