// What a metric's name says: its title, its chart, and where that goes among the others.

const TITLES = new Map([
  ["loss", "Loss"],
  ["eval/loss", "Eval loss"],
  ["perplexity", "Perplexity"],
  ["eval/perplexity", "Eval perplexity"],
  ["grad_norm", "Gradient norm"],
  ["grad_noise_scale", "Gradient noise scale"],
  ["learning_rate", "Learning rate"],
  ["param_norm", "Parameter norm"],
  ["clipped", "Share of steps clipped"],
  ["data_wait_seconds", "Wait for data, in seconds"],
]);
const FIRST = ["loss", "perplexity", "reward", "grad_norm", "grad_noise_scale", "learning_rate"];
const LAST = ["param_norm", "clipped", "data_wait_seconds"];
const EVALUATION = "eval/";

export const metricTitle = (name) => TITLES.get(name) ?? name;
export const isEvaluation = (name) => name.startsWith(EVALUATION);
export const isLesser = (name) => LAST.includes(name);

/** The evaluation sets behind `names`. Each has an eval/SET/loss that is no task's own metric. */
export function evaluationSets(names) {
  const sets = names.map((name) => /^eval\/([^/]+)\/loss$/.exec(name)?.[1]);
  return [...new Set(sets)].filter((set) => set && !names.includes(`${set}/loss`)).sort();
}

/** Takes "eval/a/loss" apart into the set "a" and the base "loss". */
export function split(name, sets) {
  if (!isEvaluation(name)) return { base: name };
  const rest = name.slice(EVALUATION.length);
  const set = sets.find((one) => rest.startsWith(`${one}/`));
  return { set, base: set ? rest.slice(set.length + 1) : rest };
}

/** The task's own metrics come between FIRST and LAST, and evaluations follow their metric. */
export function order(one, other, sets) {
  const [a, b] = [one, other].map((name) => {
    const { base, set = "" } = split(name, sets);
    const rank = FIRST.includes(base) ? FIRST.indexOf(base) : FIRST.length + 1 + LAST.indexOf(base);
    return { rank, base, set, isEvaluation: isEvaluation(name) };
  });
  const byText = (key) => a[key].localeCompare(b[key], "en", { numeric: true });
  return a.rank - b.rank || byText("base") || a.isEvaluation - b.isEvaluation || byText("set");
}
