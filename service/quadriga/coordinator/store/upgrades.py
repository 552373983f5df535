"""Works out what the first release did not record about a job. Doing it twice changes nothing."""

import hashlib

from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.store.reader import StoreReader
from quadriga.v1.job_service_pb2 import SubmitJobRequest


def complete(job: Job, reader: StoreReader) -> None:
    training = job.training
    if training.skipped_steps and len(job.attempts) > 1 and not job.expired:
        kept = len(reader.skipped_after(job.number, 0))
        training.voided_skipped_steps = training.skipped_steps - kept
    if job.spec.checkpoint.allow_changed_data and _was_submitted_without_allowance(job):
        job.spec.checkpoint.allow_changed_data = False
        # We cannot tell whether a checkpoint of the new data exists, so allow the change once more.
        job.allows_changed_data = job.training.step < job.spec.steps


def _was_submitted_without_allowance(job: Job) -> bool:
    """Whether a resume by release 0.1.0 set the key in the spec, as the submit's digest shows."""
    request = SubmitJobRequest(spec=job.spec, bundle_digest=job.bundle_digest)
    request.spec.checkpoint.allow_changed_data = False
    for steps in (job.spec.steps, job.spec.optimizer.schedule_steps):
        request.spec.steps = steps
        digest = hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()
        if digest == job.request_digest:
            return True
    return False
