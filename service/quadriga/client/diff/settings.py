"""Compares the settings and versions that made each step of two jobs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from quadriga.client.diff.report import Difference, Span, VersionDiff
from quadriga.client.records import JobStatus
from quadriga.v1.job_service_pb2 import LineageLeg
from quadriga.wire.jobs.labels import flat_settings
from quadriga.wire.jobs.spec import JobSpec, spec_to_dict
from quadriga.wire.jobs.spec_message import spec_keys

DEVICE_KIND = "device kind"

# A job may leave these open, and its legs tell what they came to.
_DECIDED_AT_START = ("resources.devices", "microbatch_size", "init_from")
# These have no part in how a step is made, so only their newest values count.
_OF_WHOLE_JOB = ("steps", "epochs", "resources.min_devices", "resources.max_devices")
_SCHEDULE, _SCHEDULE_STEPS = "optimizer.schedule", "optimizer.schedule_steps"
_UNSET = ""
_FIRST_VERSIONS = ("quadriga", "python", "jax", "jaxlib")

_Timeline = list[tuple[int, str]]
"""The first step of each value that a key has had."""
_Timelines = Mapping[str, _Timeline]


class Lineage(NamedTuple):
    job: JobStatus
    legs: Sequence[LineageLeg]


def compare_settings(a: Lineage, b: Lineage) -> list[Difference]:
    """A variable of `env` may hold a password, so its values are numbered and not shown."""
    both_ran = bool(a.legs and b.legs)
    first, second = (_settings(side, as_run=both_ran) for side in (a, b))
    keys = (first.keys() | second.keys()) - {"name"}
    if all(value == '"constant"' for own in (first, second) for _, value in own[_SCHEDULE]):
        keys.discard(_SCHEDULE_STEPS)
    if not (DEVICE_KIND in first and DEVICE_KIND in second):
        keys.discard(DEVICE_KIND)
    found = []
    for key in sorted(keys, key=lambda key: (key == DEVICE_KIND, key)):
        pair = [own.get(key, [(1, _UNSET)]) for own in (first, second)]
        if pair[0] != pair[1]:
            pair = _numbered(pair) if key.startswith("env.") else pair
            spans = ([Span(step, json.loads(text or "null")) for step, text in t] for t in pair)
            found.append(Difference(key, *spans))
    return found


def compare_versions(a: Lineage, b: Lineage) -> VersionDiff:
    first, second = (_as_known((leg.after_step, leg.versions) for leg in s.legs) for s in (a, b))
    if not (first and second):
        unknown = [side.job.id for side, own in ((a, first), (b, second)) if not own]
        return VersionDiff([], [], [], list(dict.fromkeys(unknown)))
    shared = first.keys() & second.keys()
    names = [name for name in dict.fromkeys([*_FIRST_VERSIONS, *sorted(shared)]) if name in shared]
    differences = [_difference(n, first[n], second[n]) for n in names if first[n] != second[n]]
    return VersionDiff(
        differences, sorted(first.keys() - shared), sorted(second.keys() - shared), []
    )


def compare_bundles(a: Lineage, b: Lineage) -> Difference | None:
    """Tells which files made which steps, if comparing the jobs' own would not tell it all."""
    first, second = _bundles(a), _bundles(b)
    is_plain = first == second or len(first) == len(second) == 1
    return None if is_plain else _difference("bundle", first, second)


def _bundles(lineage: Lineage) -> _Timeline:
    past = [(leg.after_step, leg.bundle_digest) for leg in lineage.legs]
    return _changes([*past, (lineage.job.step, lineage.job.bundle_digest or _UNSET)])


def _settings(lineage: Lineage, *, as_run: bool) -> _Timelines:
    job, legs = lineage
    defaults = flat_settings(spec_to_dict(JobSpec(task="", batch_size=1)))
    newest = defaults | flat_settings(job.spec)
    past = [(leg.after_step, defaults | flat_settings(spec_keys(leg.spec))) for leg in legs]
    # A fork, or a resumed job, may have yet to take a step with its newest settings.
    stretches = [*past, (job.step, newest)]
    timelines = {}
    for key in {key for _, keys in stretches for key in keys}:
        if as_run and key in _DECIDED_AT_START:
            used = past
        else:
            used = [(0, newest)] if key in _OF_WHOLE_JOB + _DECIDED_AT_START else stretches
        timelines[key] = _changes((after, keys.get(key, _UNSET)) for after, keys in used)
    kinds = ((leg.after_step, leg.device_kind) for leg in legs if leg.device_kind)
    return timelines | _as_known((after, {DEVICE_KIND: json.dumps(kind)}) for after, kind in kinds)


def _as_known(stretches: Iterable[tuple[int, Mapping[str, str]]]) -> dict[str, _Timeline]:
    """Passes over the stretches that lack a key, since not all attempts import the same."""
    values = defaultdict(list)
    for after, known in stretches:
        for key, value in known.items():
            values[key].append((after, value))
    return {key: _changes(pairs) for key, pairs in values.items()}


def _changes(values: Iterable[tuple[int, str]]) -> _Timeline:
    """Takes each value after the step that it follows. The first one holds from the start."""
    (_, first), *later = (next(run) for _, run in groupby(values, lambda pair: pair[1]))
    return [(1, first), *((after + 1, value) for after, value in later)]


def _difference(key: str, *timelines: _Timeline) -> Difference:
    return Difference(key, *([Span(step, value or None) for step, value in t] for t in timelines))


def _numbered(timelines: Sequence[_Timeline]) -> list[_Timeline]:
    distinct = dict.fromkeys(value for timeline in timelines for _, value in timeline if value)
    numbers = {value: f'"#{number}"' for number, value in enumerate(distinct, 1)}
    return [[(step, numbers.get(value, _UNSET)) for step, value in t] for t in timelines]
