"""Decides whether `run` continues an earlier sweep, and if not, says how the new one differs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from quadriga.cli.local.run_choice import compare_files, has_same_origin, setting_changes
from quadriga.cli.local.sweep_resources import chosen_keys
from quadriga.client import JobStatus, NotFoundError, SweepSummary
from quadriga.wire.bundles import archive
from quadriga.wire.bundles.read_sets import EVERYTHING
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.labels import flat_settings
from quadriga.wire.jobs.spec import JobSpec, parse_spec, spec_to_dict

if TYPE_CHECKING:
    from quadriga.client.submission import Submission


@dataclass(frozen=True)
class SweepChoice:
    # The earlier sweep that is most like the submitted one. None if that sweep has succeeded.
    sweep: SweepSummary | None = None
    # The reasons not to continue it, worded for the user.
    differences: list[str] = field(default_factory=list)
    # The changed files that none of its trials has read.
    unread_files: list[str] = field(default_factory=list)

    @property
    def continued(self) -> SweepSummary | None:
        return None if self.differences else self.sweep


def choose_sweep(
    submission: Submission,
    named: Sequence[str],
    newest_first: Iterable[SweepSummary],
    trials_of: Callable[[str], Sequence[JobStatus]],
    fetch: Callable[[str], bytes],
) -> SweepChoice:
    """Picks the newest sweep that has no differences. `fetch` downloads a bundle by its digest.

    The paths in `named` count as read, since a trial that is yet to come may be given them.
    """
    sweeps = [sweep for sweep in newest_first if chosen_keys(sweep.request_id) is not None]
    if all(sweep.state == "SUCCEEDED" for sweep in sweeps):
        return SweepChoice()
    new = archive.file_digests(submission.bundle)
    files_of = functools.cache(lambda digest: archive.file_digests(fetch(digest)))

    def compare(sweep: SweepSummary) -> SweepChoice:
        settings = _setting_differences(sweep, submission.spec)
        if sweep.bundle_digest in (None, submission.bundle_digest):
            return SweepChoice(sweep, settings)
        try:
            old = files_of(sweep.bundle_digest)
        except NotFoundError:
            return SweepChoice(sweep, [*settings, "its files have expired"])
        trials = trials_of(sweep.id)
        read = {name for job in trials for name in job.files_read}
        read |= {name for name in {*old, *new} if _is_within(name, named)}
        # Before any step, nothing tells what the task needs, and a new sweep loses nothing.
        if not any(job.step for job in trials):
            read = {EVERYTHING}
        differences, unread = compare_files(read, old, new)
        return SweepChoice(sweep, settings + differences, unread)

    alike = [sweep for sweep in sweeps if not _setting_differences(sweep, submission.spec)]
    same_name = [sweep for sweep in sweeps if sweep.name == submission.spec.name]
    same = (choice for choice in map(compare, alike) if not choice.differences)
    choice = next(same, None) or compare((alike or same_name or sweeps)[0])
    return SweepChoice() if choice.sweep and choice.sweep.state == "SUCCEEDED" else choice


def _setting_differences(sweep: SweepSummary, spec: JobSpec) -> list[str]:
    try:
        was, asked = _settings(parse_spec(sweep.spec)), _settings(spec)
    except InputError as error:
        return [f"its settings are no longer valid: {error}"]
    for key in chosen_keys(sweep.request_id) or ():
        if key not in asked:
            was.pop(key, None)
    if has_same_origin(spec, sweep.spec):
        asked["init_from"] = was["init_from"]
    keys = [key for key in sorted({*was, *asked}) if was.get(key) != asked.get(key)]
    return setting_changes(keys, was, asked, spec)


def _settings(spec: JobSpec) -> dict[str, str]:
    return flat_settings(spec_to_dict(spec))


def _is_within(name: str, paths: Sequence[str]) -> bool:
    return any(f"{name}/".startswith(f"{path}/") for path in paths)
