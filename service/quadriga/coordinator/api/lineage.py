"""Tells a client how each step of a job's history was made."""

from collections.abc import Iterator

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.model.fork import Software
from quadriga.coordinator.model.lineage import legs_up_to
from quadriga.v1 import spec_pb2
from quadriga.v1.job_service_pb2 import LineageLeg


def leg_messages(job: Job) -> Iterator[LineageLeg]:
    for leg in legs_up_to(job, job.training.step):
        spec = spec_pb2.JobSpec(**leg.spec)
        if leg.has_collectives:
            replicas = spec.resources.devices // (spec.parallelism.tensor or 1)
            spec.microbatch_size = spec.batch_size // replicas
        for software in leg.software or [Software(leg.after_step)]:
            yield LineageLeg(
                after_step=software.after_step,
                spec=spec,
                bundle_digest=leg.bundle_digest,
                versions=software.versions,
                device_kind=software.device_kind,
            )
