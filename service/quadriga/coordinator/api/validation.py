"""Validates requests, and completes their specs. A bad one is an InputError or a StatusError."""

import copy
import hashlib
import itertools
import re
import reprlib
from typing import Final

import grpc
from google.protobuf.message import Message

from quadriga.coordinator.api.statuses import PreconditionError, StatusError
from quadriga.coordinator.model.entities import Job, job_state_name
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.state import profiles
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import job_pb2, spec_pb2, worker_pb2
from quadriga.v1.job_service_pb2 import ProfileJobRequest, ResumeJobRequest
from quadriga.wire.errors import InputError, stopped_early_advice
from quadriga.wire.jobs.spec import JobSpec
from quadriga.wire.jobs.spec_message import set_fields, spec_from_message, spec_to_message
from quadriga.wire.jobs.trial_specs import check_trials

MAX_SPEC_BYTES = 256 * 2**10
MAX_WORKER_INFO_BYTES = 64 * 2**10
MAX_ID_LENGTH = 256
MAX_PROFILED_STEPS = 1_000
MAX_WORKER_DEVICES = 1024
PLATFORMS = ("cpu", "gpu", "tpu")


def completed_spec(spec: spec_pb2.JobSpec) -> spec_pb2.JobSpec:
    """Returns the spec with every default filled in."""
    if spec.HasField("sweep"):
        raise InputError("The spec has a sweep, and this call takes one job. Submit it as a sweep.")
    return spec_to_message(_read_spec(spec))


def completed_sweep_spec(spec: spec_pb2.JobSpec) -> spec_pb2.JobSpec:
    """Does the same for a sweep, and checks its trials. That may take a second."""
    if not spec.HasField("sweep"):
        raise InputError("The spec has no sweep. Submit it as a job.")
    job = _read_spec(spec)
    check_trials(job)
    return spec_to_message(job)


def _read_spec(spec: spec_pb2.JobSpec) -> JobSpec:
    if spec.ByteSize() > MAX_SPEC_BYTES:
        raise InputError(
            f"The spec has {spec.ByteSize():,} bytes, and the limit is {MAX_SPEC_BYTES:,}. "
            "Put large args in a file beside the job file."
        )
    return spec_from_message(spec)


def resumed_spec(job: Job, request: ResumeJobRequest) -> spec_pb2.JobSpec:
    if not job.has_ended:
        message = f"Job {job.id} is {job_state_name(job.state)}. Only a job that has ended resumes."
        raise PreconditionError("JOB_NOT_ENDED", message)
    check_not_expired(job)
    if job.trial and job.trial.is_invalid:
        raise PreconditionError("INVALID_TRIAL", f"Job {job.id} cannot run. {job.error}")
    if job.state == job_pb2.JOB_STATE_SUCCEEDED and job.training.stopped_early:
        raise PreconditionError("STOPPED_EARLY", stopped_early_advice(job.id))
    spec = copy.deepcopy(job.spec)
    _change_length(spec, job, request)
    if request.HasField("step_settings"):
        for field in request.step_settings.DESCRIPTOR.fields:
            spec.ClearField(field.name)  # type: ignore[arg-type]
        spec.MergeFrom(spec_pb2.JobSpec(**set_fields(request.step_settings)))
    _change_resources(spec, request.resources)
    _pin_microbatch_size(spec, job)
    spec = completed_spec(spec)
    if job.state == job_pb2.JOB_STATE_SUCCEEDED:
        _check_is_longer(spec, job)
    if (checkpoint := job.training.checkpoint) and 0 < spec.steps < checkpoint.step:
        raise PreconditionError(
            "STEPS_BEHIND_CHECKPOINT",
            f"steps is {spec.steps}, but job {job.id} has a checkpoint at step {checkpoint.step}. "
            f"Ask for {checkpoint.step} or more.",
        )
    return spec


def check_can_profile(job: Job, request: ProfileJobRequest) -> None:
    check_id("request_id", request.request_id)
    if not request.request_id:
        raise InputError("request_id is empty. Give one, and repeat it until the trace is done.")
    if not 0 < request.steps <= MAX_PROFILED_STEPS:
        raise InputError(f"steps is {request.steps}. Give 1 to {MAX_PROFILED_STEPS:,}.")
    if job.state != job_pb2.JOB_STATE_RUNNING:
        state = job_state_name(job.state).upper()
        message = f"Job {job.id} is {state}. Only a running job can be profiled."
        raise PreconditionError("JOB_NOT_RUNNING", message)
    if (other := profiles.newest(job)) and not profiles.is_over(job, other):
        message = f"Job {job.id} is being profiled already, into {profiles.path(job, other)}."
        raise PreconditionError("PROFILE_UNDER_WAY", message)


def check_deletable(job: Job) -> None:
    if not job.has_ended:
        message = f"Job {job.id} is {job_state_name(job.state)}. Cancel it before deleting it."
        raise PreconditionError("JOB_NOT_ENDED", message)


def check_nobody_starts_from(cluster: Cluster, *jobs: Job) -> None:
    """Protects checkpoints that another job starts from, until it has one of its own."""
    sweeps = (sweep for sweep in cluster.sweeps.values() if not sweep.has_ended)
    users = {sweep.spec.init_from: (f"sweep {sweep.id}", "ended") for sweep in sweeps}
    for other in (*cluster.running.values(), *cluster.queue):
        sources = other.fork.sources if other.fork and other.fork.step else [other.spec.init_from]
        for path in filter(None, () if other.training.checkpoint else sources):
            users.setdefault(path, (f"job {other.id}", "saved one of its own"))
    for job, (path, (user, event)) in itertools.product(jobs, users.items()):
        if f"{path}/".startswith(f"{job.checkpoint_location}/"):
            raise PreconditionError(
                "CHECKPOINTS_IN_USE",
                f"Nothing was deleted: {user} starts from the checkpoints of job {job.id}. "
                f"Wait until it has {event}, or have it cancelled.",
            )


def check_not_expired(job: Job) -> None:
    if job.expired:
        raise PreconditionError(
            "JOB_EXPIRED",
            f"Job {job.id} ended longer ago than the coordinator's --retention-days, so its log, "
            f"history and bundle are gone. Its checkpoints stay in {job.checkpoint_location}.",
        )


def check_room_in_queue(cluster: Cluster, user: str, most: int) -> None:
    if (queued := cluster.queue.count_by_user[user]) >= most:
        raise StatusError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            "QUEUE_FULL",
            f"The queue holds {queued:,} jobs of {user or 'yours'}, and the coordinator's "
            f"--max-queued is {most:,}. Cancel some, or wait until some have started.",
        )


def check_id(key: str, text: str) -> None:
    if len(text) > MAX_ID_LENGTH or not text.isprintable():
        raise InputError(
            f"{key} is {reprlib.repr(text)}. Use up to {MAX_ID_LENGTH} printable characters."
        )


def check_digest(key: str, text: str) -> None:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise InputError(f"{key} is {reprlib.repr(text)}. Use the digest that UploadBundle gave.")


def check_worker(info: worker_pb2.WorkerInfo) -> None:
    check_id("worker.id", info.id)
    if not info.id:
        raise InputError("worker.id is empty. Give an id that stays the same across restarts.")
    if info.platform not in PLATFORMS:
        raise InputError(f"worker.platform is {reprlib.repr(info.platform)}. Use cpu, gpu or tpu.")
    if not 0 < info.device_count <= MAX_WORKER_DEVICES:
        raise InputError(
            f"worker.device_count is {info.device_count}. Give 1 to {MAX_WORKER_DEVICES:,}."
        )
    if info.slice.id and not 0 <= info.slice.host_index < info.slice.host_count:
        raise InputError(
            f"worker.slice has host {info.slice.host_index} of {info.slice.host_count}. "
            "Hosts are numbered from 0."
        )
    if info.ByteSize() > MAX_WORKER_INFO_BYTES:
        raise InputError(f"worker is above {MAX_WORKER_INFO_BYTES:,} bytes. Give it fewer labels.")


def request_digest(request: Message) -> str:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()


def check_repeat(request_id: str, first_digest: str, digest: str, job: Job | Sweep) -> None:
    """AIP 155: a request id may be used again only for the same request."""
    if digest != first_digest:
        kind = type(job).__name__.lower()
        message = f"request_id {request_id!r} was used for {kind} {job.id} with other contents."
        raise StatusError(grpc.StatusCode.ALREADY_EXISTS, "REQUEST_ID_REUSED", message)


def check_same_user(request_id: str, job: Job | Sweep, user: str) -> None:
    """Keeps a reused request id from handing one user another's job."""
    if job.user != user:
        message = f"request_id {request_id!r} was used for another user's job. Choose another."
        raise StatusError(grpc.StatusCode.ALREADY_EXISTS, "REQUEST_ID_REUSED", message)


def _change_length(spec: spec_pb2.JobSpec, job: Job, request: ResumeJobRequest) -> None:
    """A new total of steps or of epochs replaces the old one of either kind."""
    asked = {key: value for key, value in set_fields(request).items() if key in ("steps", "epochs")}
    if not asked:
        return
    setup = job.training.setup
    if "epochs" in asked and setup and setup.steps and setup.epochs is None:
        raise InputError(f"The data of job {job.id} has no known length. Give steps, not epochs.")
    if job.steps and not spec.optimizer.schedule_steps:
        spec.optimizer.schedule_steps = job.steps
    spec.ClearField("steps")
    spec.ClearField("epochs")
    spec.MergeFrom(spec_pb2.JobSpec(**asked))


def _check_is_longer(spec: spec_pb2.JobSpec, job: Job) -> None:
    epochs = (job.training.setup and job.training.setup.epochs) or 0.0
    if 0 < spec.epochs <= max(epochs, job.spec.epochs):
        message = f"Job {job.id} has done {epochs:.4g} epochs. Ask for more epochs."
        raise PreconditionError("NO_STEPS_LEFT", message)
    if 0 < spec.steps <= job.steps:
        message = f"Job {job.id} has done all its {job.steps} steps. Ask for more steps."
        raise PreconditionError("NO_STEPS_LEFT", message)


def _change_resources(spec: spec_pb2.JobSpec, asked: spec_pb2.ResourceSpec) -> None:
    """Applies the fields that are set. A new device count replaces the old one in all its forms."""
    size_keys: Final = ("devices", "min_devices", "max_devices")
    if any(field.name in size_keys for field, _ in asked.ListFields()):
        for key in size_keys:
            spec.resources.ClearField(key)
    if asked.labels:
        spec.resources.ClearField("labels")
    spec.resources.MergeFrom(asked)


def _pin_microbatch_size(spec: spec_pb2.JobSpec, job: Job) -> None:
    """Sets the microbatch size that the trainer keeps, if the devices do not divide the batch."""
    setup, most = job.training.setup, spec.resources.devices or spec.resources.max_devices or 1
    width = max(most // max(spec.parallelism.tensor, 1), 1)
    if setup and setup.microbatch_size and spec.batch_size % width and not spec.microbatch_size:
        if setup.has_collectives:
            raise InputError(
                f"batch_size {spec.batch_size} does not divide among {width} devices, and the "
                "job's loss calls a collective over the whole batch. Use a number that does."
            )
        spec.microbatch_size = setup.microbatch_size
