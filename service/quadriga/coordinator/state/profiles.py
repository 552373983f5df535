"""Requests to trace a running job, and what its trainers answer."""

from quadriga.coordinator.model.entities import Job, Profile
from quadriga.coordinator.state.cluster import Cluster
from quadriga.v1 import trainer_pb2

REMEMBERED_PROFILES = 5
MAX_ERROR_LENGTH = 2_000


def of_request(job: Job, request_id: str) -> Profile | None:
    return next((p for p in job.profiles if request_id and p.request_id == request_id), None)


def newest(job: Job) -> Profile | None:
    """Returns the newest attempt's last request, which its assignments carry even once answered."""
    profile = job.profiles[-1] if job.profiles else None
    return profile if profile and profile.attempt == job.attempt.number else None


def begin(cluster: Cluster, job: Job, request_id: str, steps: int) -> Profile:
    number = job.profiles[-1].number + 1 if job.profiles else 1
    profile = Profile(number, request_id, job.attempt.number, steps)
    job.profiles = [*job.profiles, profile][-REMEMBERED_PROFILES:]
    cluster.save(job)
    cluster.notify_gang(job)
    return profile


def note_answer(job: Job, worker_id: str, reported: trainer_pb2.Profiled) -> None:
    """Counts one rank's answer. No rank is counted twice, since no event is applied twice."""
    if (profile := newest(job)) and profile.number == reported.number:
        profile.answers += 1
        if reported.error and not profile.error:
            profile.error = f"On {worker_id}: {reported.error[:MAX_ERROR_LENGTH]}"


def is_over(job: Job, profile: Profile) -> bool:
    attempt = job.attempts[profile.attempt - 1]
    return profile.answers >= len(attempt.ranks) or attempt.end_time is not None


def error(job: Job, profile: Profile) -> str:
    attempt = job.attempts[profile.attempt - 1]
    is_cut_off = attempt.end_time is not None and profile.answers < len(attempt.ranks)
    return profile.error or ("The attempt ended before the trace was stored." if is_cut_off else "")


def path(job: Job, profile: Profile) -> str:
    return f"{job.checkpoint_location}/profiles/{profile.number}"
