"""What stands for a job in a list: its main metric, and what tells it from jobs of its name.

`quadriga list`, the web page's list and its comparison all decide it here.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from quadriga.wire import metric_names
from quadriga.wire.jobs.spec import EarlyStoppingSpec, JobSpec, spec_to_dict

UNSET = "unset"

_DIGEST_CHARACTERS = 6
_VALUE_CHARACTERS = 32


class MainMetric(NamedTuple):
    name: str
    # "min" or "max": which end is better.
    mode: str = "min"


class Variant(NamedTuple):
    """The keys of a job's file, the digest of its bundle, and a fork's parent and step."""

    spec: Mapping[str, Any]
    bundle_digest: str
    forked_from: tuple[str, int] | None = None


def main_metric(spec: Mapping[str, Any], reported: Collection[str]) -> MainMetric:
    """Picks the metric that the job is judged by, or else the nearest thing to a held-out loss."""
    stopping, checkpoint = spec.get("early_stopping") or {}, spec.get("checkpoint") or {}
    if stopping.get("metric"):
        watched = EarlyStoppingSpec(metric=stopping["metric"], mode=stopping.get("mode"))
        return MainMetric(watched.metric, watched.direction)
    if checkpoint.get("best"):
        return MainMetric(checkpoint["best"], checkpoint.get("best_mode") or "min")
    prefix, suffix = f"{metric_names.EVAL}/", f"/{metric_names.LOSS}"
    losses = [name for name in reported if name.startswith(prefix) and name.endswith(suffix)]
    first = min(losses, key=lambda name: (name.count("/"), name), default=metric_names.LOSS)
    return MainMetric(first)


def labels(jobs: Sequence[Variant]) -> list[list[str]]:
    """Returns, for each job, a KEY=VALUE for all that differs among the jobs of its name."""
    namesakes: defaultdict[str, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        namesakes[job.spec.get("name", "")].append(index)
    found: list[list[str]] = [[] for _ in jobs]
    for indices in namesakes.values():
        columns = differences([jobs[index] for index in indices])
        for key, short_key in short_keys(columns).items():
            for index, value in zip(indices, _shortened(columns[key]), strict=True):
                if value != UNSET:
                    found[index].append(f"{short_key}={value}")
    return found


def differences(jobs: Sequence[Variant]) -> dict[str, list[str]]:
    """Maps each key in which the jobs differ to their values, the most telling key first.

    A variable of `env` may hold a password, so its values are numbered and not shown.
    """
    if len(jobs) < 2:
        return {}
    defaults = flat_settings(spec_to_dict(JobSpec(task="", batch_size=1)))
    settings = [_own_settings(job.spec, defaults) for job in jobs]
    keys = {key for own in settings for key in own} - {"name"}
    columns = {key: [own.get(key) for own in settings] for key in keys}
    counts = {key: len(set(column)) for key, column in columns.items()}
    differing = sorted((key for key in keys if counts[key] > 1), key=lambda k: (-counts[k], k))
    shown = {
        key: _numbered(columns[key]) if key.startswith("env.") else _plain(columns[key])
        for key in differing
    }
    # The job file is in the bundle, so an edit of a setting changes the digest too. It is news
    # only if it differs between jobs whose settings are the same.
    rows = [tuple(columns[key][index] for key in differing) for index in range(len(jobs))]
    digests = [job.bundle_digest[:_DIGEST_CHARACTERS] or UNSET for job in jobs]
    if len(set(zip(rows, digests, strict=True))) > len(set(rows)):
        shown["code"] = digests
    if len({job.forked_from for job in jobs}) > 1:
        origins = (job.forked_from for job in jobs)
        shown["fork"] = [f"{origin[0]}@{origin[1]}" if origin else UNSET for origin in origins]
    return shown


def choice_texts(key: str, values: Sequence[Any]) -> list[str]:
    """Writes a sweep's choices for a key as `differences` would, so those of `env` as numbers."""
    texts = [json.dumps(value, sort_keys=True, ensure_ascii=False) for value in values]
    return _numbered(texts) if key.partition(".")[0] == "env" else _plain(texts)


def flat_settings(keys: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Maps dotted keys to values as JSON, in which 4 and 4.0 differ as they do for a task."""
    flat: dict[str, str] = {}
    for key, value in keys.items():
        if isinstance(value, dict) and (value or not prefix.startswith("args.")):
            flat |= flat_settings(value, f"{prefix}{key}.")
        elif value is not None or prefix.startswith("args."):
            flat[prefix + key] = json.dumps(value, sort_keys=True, ensure_ascii=False)
    return flat


def _own_settings(spec: Mapping[str, Any], defaults: Mapping[str, str]) -> dict[str, str]:
    """Adds the defaults of keys that are newer than the job, and drops what only repeats steps."""
    own = flat_settings(spec)
    if own.get("optimizer.schedule_steps") == own.get("steps"):
        own.pop("optimizer.schedule_steps", None)
    return {**defaults, **own}


def _numbered(values: Sequence[str | None]) -> list[str]:
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    numbers = {value: f"#{number}" for number, value in enumerate(distinct, 1)}
    return [UNSET if value is None else numbers[value] for value in values]


def _plain(values: Sequence[str | None]) -> list[str]:
    """Drops the quotes around texts, unless only they tell two values apart, as in 4 and "4"."""
    quoted = [value or UNSET for value in values]
    texts = [json.loads(value) if value.startswith('"') else value for value in quoted]
    bare = [t if t and t.isprintable() else value for t, value in zip(texts, quoted, strict=True)]
    return bare if len(set(bare)) == len(set(quoted)) else quoted


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """Leaves out `args.` and `optimizer.` where the rest is clear, as in learning_rate."""
    short = {key: key.removeprefix("args.").removeprefix("optimizer.") for key in keys}
    uses = Counter([*short.values(), "name"])
    return {key: rest if uses[rest] == 1 else key for key, rest in short.items()}


def _shortened(values: Sequence[str]) -> list[str]:
    """Keeps the two ends of each long value, and numbers those that then look alike."""
    half = (_VALUE_CHARACTERS - 3) // 2
    short = [v if len(v) <= _VALUE_CHARACTERS else f"{v[:half]}...{v[-half:]}" for v in values]
    if len(set(short)) == len(set(values)):
        return short
    numbered = zip(short, values, _numbered(values), strict=True)
    return [text if text == value else text + number for text, value, number in numbered]
