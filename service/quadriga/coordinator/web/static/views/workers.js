// The workers, and which job holds each device.

import { jobLink, onNavigate, param, wholeParam } from "../lib/address.js";
import { Answer } from "../lib/answer.js";
import { fill, h } from "../lib/dom.js";
import { count, duration, whole } from "../lib/format.js";
import { badge, empty, pager, searchBox, stat, table } from "../lib/parts.js";
import { poll } from "../lib/poll.js";

const MAX_DEVICES_DRAWN = 64;

export function workersView(signal) {
  document.title = "Workers · Quadriga";
  const list = h("div");
  const answer = new Answer("workers", () => ({
    search: param("search"),
    page: wholeParam("page"),
  }));
  const show = () => fill(list, answer.show("the workers", workerList));
  const refresh = (request) => answer.refresh(request).then(show);
  onNavigate(show, signal);
  onNavigate(poll(signal, refresh, show), signal);
  show();
  const search = searchBox("Search by id, device or label", signal);
  return h("div", h("header.heading", h("h1", "Workers"), search), list);
}

function workerList(page) {
  if (!page.is_live) return empty("No run is live", "A run's workers end together with it.");
  const headings = ["Worker", "State", "Devices", "Jobs", "Labels"];
  const rows = page.workers.map((worker) => workerRow(worker, page));
  return [
    totals(page),
    rows.length ? h("div.card.workers", table(headings, rows)) : nothingFound(page),
    pager(page),
  ];
}

function nothingFound({ total }) {
  if (total) return empty("This page is past the end", "Go back to an earlier one.");
  if (param("search")) return empty("No worker matches", "Try an id, a host, a device or a label.");
  return empty("No worker has joined", "Start one with ", h("code", "quadriga worker"), ".");
}

function totals({ counts, devices }) {
  const unready = Object.entries(counts).filter(([state]) => state !== "ready");
  const stats = [
    stat(
      "Workers ready",
      whole(counts.ready),
      unready.map(([state, n]) => `${whole(n)} ${state}`).join(", "),
    ),
    stat("Devices busy", whole(devices.busy)),
    stat("Devices free", whole(devices.free)),
    stat("Devices unavailable", whole(devices.unavailable)),
  ];
  return h("div.card.standing", h("dl.stats", stats));
}

function confinement({ confines, confinement_gap: gap }) {
  if (!gap) return null;
  const title = confines ? "Confines jobs in part" : "Cannot confine jobs";
  const summary = h("summary", { class: !confines && "bad" }, title);
  return h("details.confinement", summary, h("small", gap));
}

function workerRow(worker, { job_names: names, now }) {
  const { info, state, reason, device_jobs: holders = {} } = worker;
  const { slice } = info;
  const jobIds = [...new Set(Object.values(holders))];
  const device = (_, index) => {
    const id = holders[index];
    const title = `Device ${index}: ${id ? names[id] : state === "ready" ? "free" : "unavailable"}`;
    const style = id && { background: `var(--series-${jobIds.indexOf(id) % 8})` };
    return h("a.device", { href: id && jobLink(id), tabindex: -1, title, style });
  };
  const job = (id, index) => {
    const style = { background: `var(--series-${index % 8})` };
    return h("div", h("i.swatch", { style }), h("a", { href: jobLink(id) }, names[id]));
  };
  const host = [
    info.hostname,
    info.jax_version && `JAX ${info.jax_version}`,
    slice && `host ${(slice.host_index ?? 0) + 1} of ${slice.host_count} in ${slice.id}`,
  ];
  const silence = state === "lost" && ` Last heard ${duration(now - worker.last_seen_time)} ago.`;
  const labels = Object.entries(info.labels ?? {}).sort();
  return h(
    "tr",
    h("td", h("span.name", info.id), h("small", host.filter(Boolean).join(" · "))),
    h("td", badge(state), h("small", reason, silence), confinement(info)),
    h(
      "td",
      h(
        "div.devices",
        Array.from({ length: Math.min(info.device_count, MAX_DEVICES_DRAWN) }, device),
      ),
      h(
        "small",
        count(info.device_count, `${info.platform.toUpperCase()} device`),
        info.device_kind !== info.platform && info.device_kind && ` · ${info.device_kind}`,
      ),
    ),
    h("td", jobIds.map(job)),
    h(
      "td",
      labels.map(([key, value]) => h("code.label", `${key}=${value}`)),
    ),
  );
}
