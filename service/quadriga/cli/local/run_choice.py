"""Whether `run` continues an earlier job, and if not, what sets the new one apart from it."""

from __future__ import annotations

import dataclasses
import functools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from quadriga.cli.local.request_ids import is_from_run, without_fitted_devices
from quadriga.client import JobStatus, NotFoundError
from quadriga.wire.bundles import archive
from quadriga.wire.bundles.read_sets import covers
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import JOB_ID, JobSpec, parse_spec, spec_to_dict

if TYPE_CHECKING:
    from quadriga.client.submission import Submission

_SHOWN_CHARACTERS = 60

# The digest of each file in a bundle, by its name.
_Files = Mapping[str, str]


@dataclass(frozen=True)
class Choice:
    # The earlier job that is most like this one, unless that has succeeded.
    job: JobStatus | None = None
    # Each is a reason not to continue it, in words.
    differences: list[str] = field(default_factory=list)
    # The files that differ and that it has not read, and those among them that it never had.
    unread_files: list[str] = field(default_factory=list)
    new_files: list[str] = field(default_factory=list)

    @property
    def continued(self) -> JobStatus | None:
        return None if self.differences else self.job


def choose(
    submission: Submission, newest_first: Iterable[JobStatus], fetch: Callable[[str], bytes]
) -> Choice:
    """The newest job with no differences decides. `fetch` returns the bundle with a digest."""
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
            choice = _compare_files(job, files_of(job.bundle_digest), files)
        except NotFoundError:
            choice = Choice(job, ["its files have expired"])
        return dataclasses.replace(choice, differences=settings + choice.differences)

    alike = [job for job in jobs if not any(_setting_differences(job, submission.spec))]
    namesakes = [job for job in jobs if job.name == submission.spec.name]
    same = (choice for choice in map(compare, alike) if not choice.differences)
    choice = next(same, None) or compare((alike or namesakes or jobs)[0])
    return Choice() if choice.job and choice.job.state == "SUCCEEDED" else choice


def settings_from_resume(job: JobStatus, spec: JobSpec) -> list[str]:
    """Those that a continued job keeps although the job file says otherwise, in words."""
    own, asked = _settings(job, job.spec), _flat(spec_to_dict(spec))
    keys = [key for key in own if own[key] != asked.get(key) and key != "init_from"]
    return [f"{key} {_shown(own[key])}" for key in keys if not key.startswith("resources.")]


def _setting_differences(job: JobStatus, spec: JobSpec) -> Iterator[str]:
    """What `resume` has changed is no difference, but for the number of steps."""
    try:
        first, now = _settings(job, job.submitted_spec), _settings(job, job.spec)
    except InputError as error:
        yield f"its settings are no longer valid: {error}"
        return
    first["steps"], asked = now["steps"], _flat(spec_to_dict(spec))
    if spec.init_from and JOB_ID.fullmatch(spec.init_from):
        # The job holds the folder of the job that was named, and that is named after the id.
        folder = posixpath.basename(job.spec.get("init_from", ""))
        if folder.startswith(spec.init_from):
            asked["init_from"] = now["init_from"]
    keys = sorted(asked.keys() | first.keys())
    keys = [key for key in keys if asked.get(key) not in (first.get(key), now.get(key))]
    if "steps" in keys and spec.optimizer.schedule_steps == spec.steps:
        keys = [key for key in keys if key != "optimizer.schedule_steps"]  # It only follows.
    for key in keys:
        if key.startswith("env."):  # Its value may be a password.
            yield f"{key} has changed"
        else:
            yield f"{key} was {_shown(now.get(key))} and is {_shown(asked.get(key))}"


def _settings(job: JobStatus, keys: Mapping[str, Any]) -> dict[str, str]:
    """With the defaults of keys that did not exist when the job was submitted."""
    return _flat(spec_to_dict(without_fitted_devices(job, parse_spec(keys))))


def _flat(keys: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, and values as JSON, in which 4 and 4.0 differ as they do for a task."""
    flat: dict[str, str] = {}
    for key, value in keys.items():
        if isinstance(value, dict) and (value or not prefix.startswith("args.")):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None or prefix.startswith("args."):
            flat[prefix + key] = json.dumps(value, sort_keys=True, ensure_ascii=False)
    return flat


def _shown(value: str | None) -> str:
    if value is None:
        return "not set"
    return value if len(value) <= _SHOWN_CHARACTERS else f"...{value[-_SHOWN_CHARACTERS:]}"


def _compare_files(job: JobStatus, old: _Files, new: _Files) -> Choice:
    read = set(job.files_read)
    # Python lists every folder that it imports from, so there only a listing that the trainer
    # has put down to the task counts. It reports that as the folder's entry ".".
    imported_from = {"", *(_folder(n) for n in old if n.endswith(".py") and covers(read, n))}
    come_or_gone = _entries(old) ^ _entries(new)

    def is_noticed(entry: str) -> bool:
        folder = _folder(entry)
        return covers(read, entry) or covers(read, folder + "." * (folder in imported_from))

    differences, unread = [], []
    for name in sorted(name for name in {*old, *new} if old.get(name) != new.get(name)):
        if covers(read, name) or any(map(is_noticed, _entries([name]) & come_or_gone)):
            what = "is new" if name not in old else "has changed" if name in new else "is gone"
            differences.append(f"{name} {what}")
        else:
            unread.append(name)
    return Choice(job, differences, unread, [name for name in unread if name not in old])


def _entries(names: Iterable[str]) -> set[str]:
    """The files, and the folders above them as "data/"."""
    entries = set()
    for name in names:
        while name:
            entries.add(name)
            name = _folder(name)
    return entries


def _folder(entry: str) -> str:
    """That holds it: "data/", or "" for the job's own."""
    return "".join(entry.rstrip("/").rpartition("/")[:2])
