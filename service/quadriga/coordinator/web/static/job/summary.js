// The top of a job's page.

import { metricTitle } from "../charts/metrics.js";
import { jobLink, link, sweepLink } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { compact, count, duration, moment, number, percent, whole } from "../lib/format.js";
import { badge, progress, stat } from "../lib/parts.js";
import { deviceCount, secondsLeft, stateOf, totalSteps } from "./facts.js";

export function summary(job) {
  const parameters = job.setup?.trained_parameters;
  const attempt = job.attempts?.at(-1);
  const facts = [
    job.spec.task,
    parameters && `${compact(parameters)} parameters`,
    attempt && count(deviceCount(attempt), "device"),
    `submitted ${moment(job.create_time)}${job.user ? ` by ${job.user}` : ""}`,
  ];
  const peers = job.trial ? `sweeps/${job.trial.sweep_id}` : "jobs";
  const compare = h("a.button", { href: link(peers, { pick: job.id }) }, "Compare with…");
  return [
    h("header.heading", h("h1", job.spec.name), badge(stateOf(job)), h("div.tools", compare)),
    h("p.byline", h("code", job.id), ` · ${facts.filter(Boolean).join(" · ")}`, origin(job)),
    h("div", job.trial && trial(job)),
    h("div", notice(job)),
    h(
      "div.card.standing",
      h("dl.stats", stats(job)),
      progress(job),
    ),
  ];
}

function trial({ trial: { sweep_id: sweepId, number: place, settings } }) {
  const sweep = h("a", { href: sweepLink(sweepId) }, "sweep ", h("code", sweepId));
  const labels = settings.map((setting) => [" ", h("code.label", setting)]);
  return h("p.trial", h("b", `Trial ${place}`), " of ", sweep, " ", labels);
}

function trialEnd({ id, trial, error }) {
  const hasDiverged = trial?.state === "diverged" && !error;
  if (hasDiverged) return h("p.notice", h("b", "It diverged. "), trial.reason);
  if (trial?.state !== "stopped") return null;
  const advice = [" ", h("code", `quadriga resume ${id}`), " continues it."];
  return h("p.notice", trial.reason, advice);
}

function origin({ id, forked_from: parent }) {
  if (!parent) return null;
  const compare = h("a", { href: link("compare", { job: [parent.id, id] }) }, "compare");
  const name = h("a", { href: jobLink(parent.id) }, h("code", parent.id));
  return [" · forked from ", name, ` at step ${whole(parent.step ?? 0)} (`, compare, ")"];
}

function notice(job) {
  if (job.state === "queued") {
    return h("p.notice", h("b", `Place ${whole(job.queue_position)} in line. `), job.wait_reason);
  }
  return [
    job.state === "running" && job.attempts.at(-1).is_replay && replay(job),
    job.state === "interrupted" && interruption(job),
    job.error && failure(job),
    earlyStop(job),
    trialEnd(job),
    job.lost_steps && lostNotice(job.lost_steps),
    job.expired && h("p.notice", "Its history and log were past their retention, and are gone."),
  ];
}

function replay({ attempts, forked_from: parent }) {
  const reached = `It has reached step ${whole(attempts.at(-1).last_step ?? 0)}`;
  return h("p.notice", h("b", "Replaying its parent. "), `${reached} of ${whole(parent.step)}.`);
}

function earlyStop({ state, step, spec, events = [] }) {
  if (state !== "succeeded" || !(step < spec.steps)) return null;
  const event = events.findLast(({ kind }) => kind === "stopped_early");
  return h("p.notice.good", h("b", "Stopped early. "), event?.message);
}

function interruption({ id }) {
  const commands = [h("code", "quadriga run"), ", or ", h("code", `quadriga resume ${id}`)];
  const advice = ["The same ", commands, " with its home, continues it."];
  return h("p.notice", h("b", "Its run was interrupted. "), advice);
}

/** The exception comes first, since it is the last thing in a traceback. */
function failure({ error, exception }) {
  const text = (content) => h("pre", { tabindex: 0 }, content.trim());
  const traceback = exception && h("details", h("summary", "Traceback"), text(error));
  return h("div.notice.failure", text(exception ?? error), traceback);
}

function lostNotice({ first, last, reason }) {
  const steps = first < last ? `steps ${whole(first)} to ${whole(last)}` : `step ${whole(last)}`;
  return h("p.notice", h("b", `No checkpoint holds ${steps}. `), reason);
}

function stats(job) {
  const { metrics = {}, attempts = [], checkpoint } = job;
  const perplexity = (value) => value != null && `perplexity ${number(value)}`;
  const main = job.main_metric.name === "loss" ? "eval/loss" : job.main_metric.name;
  const twin = main.endsWith("/loss") ? main.replace(/loss$/, "perplexity") : "";
  const seconds = Object.values(job.seconds_spent ?? {}).reduce((sum, part) => sum + part, 0);
  const skipped = job.skipped_steps && ` · ${whole(job.skipped_steps)} skipped`;
  return [
    stat("Step", whole(job.step), [`of ${totalSteps(job)}`, skipped]),
    stat("Loss", number(metrics.loss), perplexity(metrics.perplexity)),
    stat(metricTitle(main), number(metrics[main]), perplexity(metrics[twin])),
    job.end_time ? stat("Took", duration(seconds), `ended ${moment(job.end_time)}`) : speed(job),
    stat(
      "Goodput",
      percent(job.goodput),
      attempts.length && `over ${count(attempts.length, "attempt")}`,
    ),
    stat(
      "Checkpoint",
      checkpoint ? whole(checkpoint.step) : "–",
      checkpoint && `saved ${moment(checkpoint.create_time)}`,
    ),
  ];
}

function speed(job) {
  const { steps_per_second: steps, setup } = job;
  if (!steps) return stat("Speed", "–");
  const [perStep, unit] = setup?.tokens_per_step
    ? [setup.tokens_per_step, "tokens/s"]
    : [job.spec.batch_size, "examples/s"];
  const peak = setup?.peak_flops_per_second;
  const use =
    peak && setup.flops_per_step && ` · MFU ${percent((steps * setup.flops_per_step) / peak)}`;
  const note = [job.spec.steps && `${duration(secondsLeft(job))} left`, use];
  return stat("Speed", [compact(steps * perStep), h("small", unit)], note);
}
