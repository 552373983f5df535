"""Decides whether `run` continues an earlier job, and if not, says how the new one differs."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from quadriga.cli.local.resources import is_from_run, without_fitted_devices
from quadriga.client import JobStatus, NotFoundError
from quadriga.wire.bundles import archive
from quadriga.wire.bundles.read_sets import noticed
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.labels import flat_settings
from quadriga.wire.jobs.spec import JOB_ID, JobSpec, parse_spec, spec_to_dict

if TYPE_CHECKING:
    from quadriga.client.submission import Submission

_SHOWN_CHARACTERS = 60

# The digest of each file in a bundle, by its name.
_Files = Mapping[str, str]


@dataclass(frozen=True)
class Choice:
    # The earlier job that is most like the submitted one. None if that job has succeeded.
    job: JobStatus | None = None
    # The reasons not to continue it, worded for the user.
    differences: list[str] = field(default_factory=list)
    # The changed files that the job has not read, and those among them that are new.
    unread_files: list[str] = field(default_factory=list)
    new_files: list[str] = field(default_factory=list)

    @property
    def continued(self) -> JobStatus | None:
        return None if self.differences else self.job


def choose(
    submission: Submission, newest_first: Iterable[JobStatus], fetch: Callable[[str], bytes]
) -> Choice:
    """Picks the newest job that has no differences. `fetch` downloads a bundle by its digest."""
    jobs = [job for job in newest_first if is_from_run(job)]
    if all(job.state == "SUCCEEDED" for job in jobs):
        return Choice()
    files = archive.file_digests(submission.bundle)
    files_of = functools.cache(lambda digest: archive.file_digests(fetch(digest)))

    def compare(job: JobStatus) -> Choice:
        settings = list(_setting_differences(job, submission.spec))
        if job.bundle_digest in (None, submission.bundle_digest):
            return Choice(job, settings)
        try:
            old = files_of(job.bundle_digest)
        except NotFoundError:
            return Choice(job, [*settings, "its files have expired"])
        differences, unread = compare_files(set(job.files_read), old, files)
        return Choice(job, settings + differences, unread, [n for n in unread if n not in old])

    alike = [job for job in jobs if not any(_setting_differences(job, submission.spec))]
    same_name = [job for job in jobs if job.name == submission.spec.name]
    same = (choice for choice in map(compare, alike) if not choice.differences)
    choice = next(same, None) or compare((alike or same_name or jobs)[0])
    return Choice() if choice.job and choice.job.state == "SUCCEEDED" else choice


def settings_from_resume(job: JobStatus, spec: JobSpec) -> list[str]:
    """Describes the settings that `resume` gave the job and that the job file does not have."""
    own, asked = _settings(job, job.spec), flat_settings(spec_to_dict(spec))
    keys = [key for key in own if own[key] != asked.get(key) and key != "init_from"]
    return [f"{key} {_shown(own[key])}" for key in keys if not key.startswith("resources.")]


def _setting_differences(job: JobStatus, spec: JobSpec) -> Iterator[str]:
    """Describes each changed setting. Of those that `resume` changed, only its length counts."""
    try:
        first, now = _settings(job, job.submitted_spec), _settings(job, job.spec)
    except InputError as error:
        yield f"its settings are no longer valid: {error}"
        return
    asked = flat_settings(spec_to_dict(spec))
    if spec.precision == "float32" and "precision" not in job.submitted_spec:
        del asked["precision"]  # Version 0.1.0 did not record whether the job file had it.
    length = ["steps", "epochs", *["optimizer.schedule_steps"] * ("epochs" in first)]
    first = {k: v for k, v in first.items() if k not in length}
    first |= {key: now[key] for key in length if key in now}
    if has_same_origin(spec, job.spec):
        asked["init_from"] = now["init_from"]
    keys = sorted(asked.keys() | first.keys())
    keys = [key for key in keys if asked.get(key) not in (first.get(key), now.get(key))]
    yield from setting_changes(keys, now, asked, spec)


def has_same_origin(spec: JobSpec, stored: Mapping[str, Any]) -> bool:
    """Where `init_from` is a job's id, the stored spec has that job's checkpoint folder."""
    id, folder = spec.init_from or "", posixpath.basename(stored.get("init_from", ""))
    return bool(JOB_ID.fullmatch(id)) and folder.startswith(id)


def setting_changes(
    keys: list[str], was: Mapping[str, str], asked: Mapping[str, str], spec: JobSpec
) -> list[str]:
    if {"steps", "epochs"} & {*keys} and spec.optimizer.schedule_steps == (spec.steps or None):
        keys = [key for key in keys if key != "optimizer.schedule_steps"]  # Its default is `steps`.
    return [_setting_change(key, was.get(key), asked.get(key)) for key in keys]


def _setting_change(key: str, was: str | None, now: str | None) -> str:
    if key.removeprefix("sweep.parameters.").startswith("env."):  # Its value may be a password.
        return f"{key} has changed"
    return f"{key} was {_shown(was)} and is {_shown(now)}"


def _settings(job: JobStatus, keys: Mapping[str, Any]) -> dict[str, str]:
    """Flattens a stored spec, adding the defaults of keys that are newer than the job."""
    return flat_settings(spec_to_dict(without_fitted_devices(job, parse_spec(keys))))


def _shown(value: str | None) -> str:
    if value is None:
        return "not set"
    return value if len(value) <= _SHOWN_CHARACTERS else f"...{value[-_SHOWN_CHARACTERS:]}"


def compare_files(read: set[str], old: _Files, new: _Files) -> tuple[list[str], list[str]]:
    """Describes the changes that matter to a task that has `read` these, and names the others."""
    changed = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    seen = noticed(read, old, new, changed)
    differences = [
        f"{name} {'is new' if name not in old else 'has changed' if name in new else 'is gone'}"
        for name in sorted(seen)
    ]
    return differences, [name for name in changed if name not in seen]
