"""A job that is checked and packed, ready to be sent."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from quadriga.client.task_arguments import check_swept_arguments
from quadriga.wire.bundles import archive as bundle
from quadriga.wire.bundles import files as bundle_files
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.job_file import Overrides, job_from_keys, load_job
from quadriga.wire.jobs.spec import JOB_ID, JobSpec
from quadriga.wire.jobs.trial_specs import probes, trial_spec


@dataclasses.dataclass(frozen=True)
class Submission:
    spec: JobSpec
    bundle: bytes

    @property
    def bundle_digest(self) -> str:
        return bundle.digest(self.bundle) if self.bundle else ""


def prepare(
    job: Path | str | Mapping[str, object],
    folder: Path | str | None = None,
    overrides: Overrides = (),
    exclude: Iterable[Path] = (),
) -> Submission:
    """Checks and packs a job without a coordinator, so bad input shows early. Raises InputError."""
    if isinstance(job, Mapping):
        return _packed(job_from_keys(job, overrides), folder, exclude)
    spec = load_job(job, overrides)
    try:
        return _packed(spec, folder or Path(job).parent, exclude)
    except InputError as error:
        raise InputError(f"{job}: {error}") from None


def named_paths(spec: JobSpec, folder: Path) -> list[str]:
    """Returns the paths in `folder` that the job names, or that any trial of its sweep may."""
    jobs = [trial_spec(spec, values) for values in probes(spec.sweep)] if spec.sweep else [spec]
    names = (name for job in jobs for name in bundle_files.named_paths(job, folder.resolve()))
    return list(dict.fromkeys(names))


def _checkpoint_path(text: str, folder: Path | str | None) -> Path:
    """Resolves `init_from` to an absolute path, since a checkpoint is too large for the bundle."""
    if Path(text).is_absolute():
        return Path(text)  # Perhaps only the workers have it.
    path = Path(folder or ".", os.path.expanduser(text)).resolve()  # noqa: PTH111 - never raises
    if not path.is_dir():
        raise InputError(
            f"init_from is {text!r}, and there is no folder {path}. Give a checkpoint, a job's "
            "checkpoint folder or a job's id."
        )
    return path


def _packed(spec: JobSpec, folder: Path | str | None, exclude: Iterable[Path]) -> Submission:
    if spec.init_from and "://" not in spec.init_from and not JOB_ID.fullmatch(spec.init_from):
        checkpoint = _checkpoint_path(spec.init_from, folder)
        spec, exclude = dataclasses.replace(spec, init_from=str(checkpoint)), [*exclude, checkpoint]
    check_swept_arguments(spec, None if folder is None else Path(folder))
    if folder is None:
        if spec.files or spec.task.rpartition(":")[0].endswith(".py"):
            raise InputError("This job needs files of its own. Say where they are with folder=.")
        return Submission(spec, bundle=b"")
    files = bundle_files.select(folder, spec.files, exclude, named_paths(spec, Path(folder)))
    return Submission(spec, bundle.archive(files))
