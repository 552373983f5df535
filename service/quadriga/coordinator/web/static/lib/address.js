// The address holds all that a link should carry, as in #/jobs/ID?from=100&to=200.

export function current() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { parts: path.split("/").filter(Boolean), params: new URLSearchParams(query.join("?")) };
}

export const param = (name) => current().params.get(name);
export const params = (name) => current().params.getAll(name);

/** A parameter as a whole number from 1, or null. */
export function wholeParam(name) {
  return /^[1-9]\d{0,14}$/.test(param(name)) ? Number(param(name)) : null;
}

/** An array repeats its parameter, and a falsy value removes it. */
export function link(path, values = {}, search = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    search.delete(name);
    for (const one of [value].flat().filter(Boolean)) search.append(name, one);
  }
  return `#/${path}${search.size ? `?${search}` : ""}`;
}

export const jobLink = (id, values) => link(`jobs/${id}`, values);
export const sweepLink = (id) => link(`sweeps/${id}`);

/** The present address with some parameters changed. */
export function changed(values) {
  return link(current().parts.join("/"), values, current().params);
}

/** With `remember`, the browser's Back button undoes the change. */
export function change(values, { remember = false } = {}) {
  history[remember ? "pushState" : "replaceState"](null, "", changed(values));
  dispatchEvent(new Event("hashchange"));
}

export function onNavigate(listener, signal) {
  // The router listens first, and a view that it has just closed is no longer called.
  addEventListener("hashchange", listener, { signal });
}
