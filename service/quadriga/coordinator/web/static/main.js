// Shows the view that the address names.
//
// A view is a function of an AbortSignal and the address's last part, and gives an element. The
// signal fires when the view is left, which ends its polling and its listeners.

import { current, onNavigate } from "./lib/address.js";
import { connection, signOut, token } from "./lib/api.js";
import { runEnded } from "./lib/closing.js";
import { fill, h } from "./lib/dom.js";
import { clock } from "./lib/format.js";
import { empty } from "./lib/parts.js";
import { offerThemes } from "./lib/theme.js";
import { compareView } from "./views/compare.js";
import { jobView } from "./views/job.js";
import { jobsView } from "./views/jobs.js";
import { signInView } from "./views/sign_in.js";
import { sweepView } from "./views/sweep.js";
import { workersView } from "./views/workers.js";

const main = document.querySelector("main");
const signOutButton = document.getElementById("sign-out");
let shown = { path: null, leaving: new AbortController() };

function viewAt([section = "jobs", id]) {
  if (section === "jobs") return id ? (signal) => jobView(signal, id) : jobsView;
  if (section === "sweeps" && id) return (signal) => sweepView(signal, id);
  if (section === "workers") return workersView;
  if (section === "compare") return compareView;
  return () => empty("There is no such page", "Choose Jobs or Workers above.");
}

function mount(path, view) {
  shown.leaving.abort();
  shown = { path, leaving: new AbortController() };
  signOutButton.hidden = !token();
  main.replaceChildren(view(shown.leaving.signal));
  scrollTo(0, 0);
}

function route() {
  const { parts } = current();
  const section = parts[0] === "workers" ? "#/workers" : "#/jobs";
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === section ? "page" : null;
  }
  if (parts.join("/") !== shown.path) mount(parts.join("/"), viewAt(parts));
}

function askForToken(reason) {
  const refusal = token() ? reason : "";
  signOut();
  mount(null, () => signInView(refusal, route));
}

function showOutage(reason) {
  const banner = document.getElementById("outage");
  const { lastAnswerTime: since, reopenCommand: command } = connection;
  banner.hidden = !reason && !command;
  if (command) fill(banner, "The run has ended. To open this page again: ", h("code", command));
  else fill(banner, reason, reason && since && ` Showing what it said at ${clock(since)}.`);
}

/** After a run has ended, the next one or `quadriga ui` may serve at the same address. */
async function followRuns() {
  const until = (isAway) =>
    new Promise((resolve) => {
      const check = ({ detail }) => Boolean(detail) === isAway && resolve();
      connection.addEventListener("outage", check);
    });
  for (;;) {
    await runEnded();
    showOutage("");
    await until(true);
    await until(false);
    connection.reopenCommand = null;
    showOutage("");
  }
}

connection.addEventListener("denied", (event) => askForToken(event.detail));
connection.addEventListener("outage", (event) => showOutage(event.detail));
signOutButton.onclick = () => askForToken("");
addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input")) return;
  event.preventDefault();
  search.focus();
});
if (navigator.locks) followRuns();
offerThemes(document.getElementById("theme"));
onNavigate(route);
route();
