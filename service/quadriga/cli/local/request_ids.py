"""The request id of a local job, which records whether `run` or the user chose its device count."""

import dataclasses
import uuid

from quadriga.client import JobStatus
from quadriga.wire.jobs.spec import JobSpec

_FITTED, _SIZED = "run", "run+resources"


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
