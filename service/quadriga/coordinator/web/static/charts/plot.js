// A canvas over the axis of steps, with what every chart has: a cursor, a read-out and zooming.

import { fill, h } from "../lib/dom.js";
import { themed } from "../lib/theme.js";
import { clamp, labeller, ticks } from "./scales.js";

const AXIS_HEIGHT = 24;
const SHORTEST_DRAG = 5;

/**
 * `paint(frame)` draws the chart, and calls `frame.begin(left)` first to set its left margin.
 * `explain(step, y)` gives the read-out, where `y` is null under the keyboard.
 */
export class Plot {
  #canvas = h("canvas");
  #cursor = h("div.cursor", { hidden: true });
  #brush = h("div.brush", { hidden: true });
  #readout = h("div.readout", { hidden: true, role: "status" });
  #dragStart = null;
  #pointerY = null;
  #frame = null;

  constructor(steps, label, signal, paint, explain) {
    Object.assign(this, { steps, paint, explain });
    const attributes = { tabindex: 0, role: "group", "aria-label": `Chart of ${label}` };
    this.element = h(
      "div.plot",
      attributes,
      this.#canvas,
      this.#brush,
      this.#cursor,
      this.#readout,
    );
    onStale(this.element, signal, () => this.draw());
    steps.addEventListener("cursor", () => this.#showCursor(), { signal });
    Object.assign(this.element, {
      onpointerdown: (event) => this.#press(event),
      onpointermove: (event) => this.#move(event),
      onpointerup: (event) => this.#release(event),
      onpointercancel: () => this.#leave(),
      onpointerleave: (event) => event.pointerType === "touch" || this.#leave(),
      onblur: () => this.#pointerY === null && steps.point(null),
      ondblclick: () => steps.showAll(),
      onkeydown: (event) => this.#key(event),
    });
  }

  draw() {
    const context = blankCanvas(this.#canvas);
    if (!context) return;
    const { clientWidth: width, clientHeight: height } = this.element;
    this.#frame = new Frame(context, width, height, this.steps.range);
    this.paint(this.#frame);
    this.#showCursor();
  }

  #press(event) {
    if (event.button !== 0) return;
    this.element.setPointerCapture(event.pointerId);
    this.#dragStart = this.#x(event);
    this.#move(event);
  }

  #move(event) {
    if (!this.#frame) return;
    const x = this.#x(event);
    this.#pointerY = event.offsetY;
    this.steps.pointedAt = this;
    this.steps.point(this.#frame.stepAt(x));
    if (this.#dragStart === null) return;
    this.#brush.hidden = false;
    this.#brush.style.left = `${Math.min(x, this.#dragStart)}px`;
    this.#brush.style.width = `${Math.abs(x - this.#dragStart)}px`;
  }

  #release(event) {
    const [left, right] = [this.#dragStart, this.#x(event)].sort((a, b) => a - b);
    const wasDragged = this.#dragStart !== null && right - left >= SHORTEST_DRAG;
    this.#dragStart = null;
    this.#brush.hidden = true;
    if (!wasDragged) return;
    this.steps.show(this.#frame.stepAt(left), this.#frame.stepAt(right));
    this.#move(event);
  }

  #leave() {
    this.#dragStart = this.#pointerY = null;
    this.#brush.hidden = true;
    this.steps.point(null);
  }

  #key(event) {
    const { steps } = this;
    const [first, last] = steps.range;
    const go = (direction) => {
      if (event.shiftKey) steps.pan(direction / 4);
      else steps.point((steps.cursor ?? last) + direction * Math.ceil((last - first) / 100));
    };
    const action = {
      ArrowLeft: () => go(-1),
      ArrowRight: () => go(1),
      "+": () => steps.scale(1 / 2),
      "=": () => steps.scale(1 / 2),
      "-": () => steps.scale(2),
      Escape: () => steps.showAll(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    steps.pointedAt = this;
    action();
  }

  #x(event) {
    return clamp(event.offsetX, this.#frame.left, this.#frame.right);
  }

  #showCursor() {
    const { cursor, pointedAt } = this.steps;
    const frame = this.#frame;
    const isInSight = frame && cursor !== null && cursor >= frame.first && cursor <= frame.last;
    const content = isInSight && pointedAt === this && this.explain(cursor, this.#pointerY);
    this.#cursor.hidden = !isInSight;
    this.#readout.hidden = !content;
    if (!isInSight) return;
    const x = frame.x(cursor);
    this.#cursor.style.left = `${x}px`;
    if (!content) return;
    fill(this.#readout, content);
    placeReadout(this.#readout, x, this.#pointerY ?? 0);
  }
}

/** Calls `draw` whenever the element's size or the theme changes. */
export function onStale(element, signal, draw) {
  const resizing = new ResizeObserver(draw);
  resizing.observe(element);
  signal.addEventListener("abort", () => resizing.disconnect());
  addEventListener("themechange", draw, { signal });
}

/** Clears a canvas and fits it to its parent. Gives its context, or null while it is hidden. */
export function blankCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas.parentElement;
  if (!width) return null;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${themed("sans")}`;
  context.textBaseline = "middle";
  return context;
}

/** Puts a read-out beside a point of its plot, on the side that has room. */
export function placeReadout(readout, x, y) {
  const { offsetWidth: width, offsetHeight: height, parentElement: plot } = readout;
  const left = x + 14 + width <= plot.clientWidth - 8 ? x + 14 : x - 14 - width;
  const top = clamp(y - height / 2, 0, plot.clientHeight - AXIS_HEIGHT - height);
  readout.style.transform = `translate(${Math.max(0, left)}px, ${top}px)`;
}

/** The geometry of one drawing. Each step is as wide as any other, the first and last too. */
class Frame {
  top = 8;
  left = 0;

  constructor(context, width, height, [first, last]) {
    Object.assign(this, { context, first, last, right: width - 8, bottom: height - AXIS_HEIGHT });
  }

  x(step) {
    return this.left + (step - this.first + 0.5) * this.#stepWidth;
  }

  stepAt(x) {
    return this.first - 0.5 + (x - this.left) / this.#stepWidth;
  }

  /** Sets the left margin, and labels the steps. */
  begin(left) {
    const { context } = this;
    this.left = left;
    context.fillStyle = themed("faint");
    context.textAlign = "center";
    const steps = ticks(this.first, this.last, (this.right - left) / 85, 1);
    const label = labeller(steps);
    for (const step of steps) {
      const half = context.measureText(label(step)).width / 2;
      context.fillText(
        label(step),
        Math.min(this.x(step), this.right + 8 - half),
        this.bottom + 14,
      );
    }
  }

  /** From here on, nothing reaches further than `bleed` into the side margins. */
  clip(bleed = 0) {
    this.context.beginPath();
    this.context.rect(this.left - bleed, 0, this.right - this.left + 2 * bleed, this.bottom);
    this.context.clip();
  }

  get #stepWidth() {
    return (this.right - this.left) / (this.last - this.first + 1);
  }
}
