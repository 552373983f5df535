// The jobs to compare, as the address lists them. A job's place in that list is its colour, so one
// that is removed leaves a gap.

import { change, link, params } from "./address.js";
import { h } from "./dom.js";
import { count } from "./format.js";

/** As many as there are colours for. */
const MAX_COMPARED = 8;
const GAP = "-";

export class Picks {
  /** Reads them from the parameter `name`. */
  constructor(name) {
    const unrepeated = (id, index, all) => (all.indexOf(id) === index && id) || GAP;
    this.places = params(name).map(unrepeated).slice(0, MAX_COMPARED);
    this.ids = this.places.filter((id) => id !== GAP);
  }

  colour(id) {
    return `series-${this.places.indexOf(id)}`;
  }

  with(id) {
    const gap = this.places.indexOf(GAP);
    return gap < 0 ? [...this.places, id] : this.places.with(gap, id);
  }

  without(id) {
    const places = this.places.map((one) => (one === id ? GAP : one));
    return places.slice(0, places.findLastIndex((one) => one !== GAP) + 1);
  }
}

export function pickBox(id, name) {
  const picks = new Picks("pick");
  const isPicked = picks.ids.includes(id);
  return h("input", {
    type: "checkbox",
    "aria-label": `Compare ${name}`,
    title: `Compare up to ${MAX_COMPARED} jobs`,
    checked: isPicked,
    disabled: !isPicked && picks.ids.length >= MAX_COMPARED,
    onchange: () => change({ pick: isPicked ? picks.without(id) : picks.with(id) }),
  });
}

export function compareButtons() {
  const { ids, places: job } = new Picks("pick");
  if (!ids.length) return null;
  return [
    h("button.quiet", { onclick: () => change({ pick: null }) }, "Clear"),
    h(
      "a.button.primary",
      { href: link("compare", { job }) },
      `Compare ${count(ids.length, "job")}`,
    ),
  ];
}
