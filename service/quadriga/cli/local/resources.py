"""Fits the resources that a job asks for to the devices of the local workers."""

import dataclasses
import uuid
from collections.abc import Mapping

from quadriga.cli.local.service import LocalDevices
from quadriga.cli.terminal.job_text import count
from quadriga.client import JobStatus
from quadriga.wire.errors import InputError, one_of
from quadriga.wire.jobs.spec import BUILT_IN_TASKS, JobSpec, ResourceSpec, most_devices_that_divide

# The request id of a local job records whether `run` or the user chose its device count.
_FITTED, _SIZED = "run", "run+resources"


def check_offered(spec: JobSpec, environment: Mapping[str, str]) -> None:
    """Refuses what local workers cannot offer, whatever devices they turn out to have."""
    if spec.resources.labels:
        raise InputError(
            f"resources.labels asks for {', '.join(spec.resources.labels)}, and local workers "
            "have no labels. Add --set resources.labels=null, or submit the job to a cluster."
        )
    for name in spec.secrets:
        if not environment.get(name):
            raise InputError(f"The job needs the secret {name}. Export it in this shell first.")


def fit(spec: JobSpec, devices: LocalDevices) -> ResourceSpec:
    """Returns the job's resources, with a device count if it had none. Raises InputError."""
    wanted, counts = spec.resources, _placeable_counts(devices)
    if devices.platform != "cpu" and devices.workers > devices.hosts:
        raise InputError(
            f"{devices.workers} workers would all take the same {devices.platform} devices. "
            "Use one worker on each machine, or add --cpu-devices."
        )
    if wanted.platform not in (None, devices.platform):
        fix = "--cpu-devices" if wanted.platform == "cpu" else "--set resources.platform=null"
        raise InputError(
            f"resources.platform is {wanted.platform}, and the devices here are "
            f"{devices.platform}. Add {fix} to run it here."
        )
    if not wanted.is_sized:
        most = most_devices_that_divide(spec, 1 if takes_one(spec, devices) else max(counts))
        while most not in counts:
            most = most_devices_that_divide(spec, most - 1)
        return dataclasses.replace(wanted, devices=most)
    usable = (option for option in counts if not option % spec.parallelism.tensor)
    if not any(wanted.fewest <= option <= wanted.most for option in usable):
        is_cpu = devices.platform == "cpu"
        more = f"Add --cpu-devices {wanted.fewest}, or change" if is_cpu else "Change"
        up_to = "up to " * (devices.total < devices.workers * devices.per_worker)
        raise InputError(
            f"The job needs {count(wanted.fewest, 'device')}, and "
            f"{count(devices.workers, 'worker')} of {up_to}{count(devices.per_worker, 'device')} "
            f"can give it {one_of(sorted(counts))}. {more} its resources."
        )
    return wanted


def as_first_asked(job: JobStatus, spec: JobSpec) -> JobSpec:
    """Drops a device count that `run` chose, and keeps the microbatch size that the job has."""
    spec = without_fitted_devices(job, spec)
    return dataclasses.replace(spec, microbatch_size=job.microbatch_size)


def without_fitted_devices(job: JobStatus, spec: JobSpec) -> JobSpec:
    if not job.request_id.startswith(f"{_FITTED}-"):
        return spec
    return dataclasses.replace(spec, resources=dataclasses.replace(spec.resources, devices=None))


def new_request_id(spec: JobSpec) -> str:
    return f"{_SIZED if spec.resources.is_sized else _FITTED}-{uuid.uuid4().hex}"


def is_from_run(job: JobStatus) -> bool:
    return job.request_id.startswith((f"{_FITTED}-", f"{_SIZED}-"))


def takes_one(spec: JobSpec, devices: LocalDevices) -> bool:
    """Each CPU device holds a copy of the state, and a large model's products use all cores."""
    has_base = bool(spec.args.get("pretrained") or spec.args.get("adapter"))
    is_fine_tune = spec.task in BUILT_IN_TASKS and has_base
    is_cpu_default = devices.platform == "cpu" and not devices.are_chosen
    return is_fine_tune and is_cpu_default and not spec.parallelism.is_sharded


def _placeable_counts(devices: LocalDevices) -> set[int]:
    """Returns the possible device counts. A job takes equally many from each of its workers."""
    return {
        workers * each
        for counts in devices.by_kind or [[devices.per_worker] * devices.workers]
        for workers, most in enumerate(sorted(counts, reverse=True), start=1)
        for each in range(1, most + 1)
    }
