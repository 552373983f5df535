"""Submits and finds jobs and sweeps, lists and drains workers, and manages tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from quadriga.client.connection import Connection
from quadriga.client.errors import NotFoundError, StateError, UnsupportedError
from quadriga.client.job import Job
from quadriga.client.records import (
    FINAL_STATES,
    GrantStatus,
    JobStatus,
    TokenStatus,
    WorkerStatus,
    grant_status,
    job_status,
    token_status,
    worker_status,
)
from quadriga.client.sweep import Sweep
from quadriga.client.sweep_records import SweepSummary, sweep_summary
from quadriga.v1 import access_service_pb2 as access_rpc
from quadriga.v1 import job_pb2
from quadriga.v1 import job_service_pb2 as rpc
from quadriga.v1 import sweep_service_pb2 as sweep_rpc
from quadriga.wire.errors import InputError, listed, suggest
from quadriga.wire.jobs.spec import JOB_ID, JobSpec
from quadriga.wire.jobs.spec_message import spec_to_message
from quadriga.wire.security.credentials import Credentials, find_credentials
from quadriga.wire.security.tokens import check_holder, new_token, parse_role, token_hash
from quadriga.wire.transport.channels import DEFAULT_COORDINATOR, parse_addresses

if TYPE_CHECKING:
    from quadriga.client.submission import Submission
    from quadriga.wire.jobs.job_file import Overrides

_PAGE_SIZE = 200
_TRANSFER_TIMEOUT_SECONDS = 1800.0
_ID_PREFIX = re.compile(r"[0-9a-f]{4,11}")

T = TypeVar("T")


class Client:
    """Talks to whichever of `addresses` is serving. Default: QUADRIGA_COORDINATOR, or loopback.

    A secured one needs `credentials`, a folder, or else a `token` and the file `ca`. Their
    defaults are QUADRIGA_CREDENTIALS, QUADRIGA_TOKEN and QUADRIGA_CA.
    Waiting on a job outlasts a coordinator that is down for up to `outage_seconds`.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        ca: Path | str | None = None,
        credentials: Path | str | Credentials | None = None,
        outage_seconds: float = 600.0,
    ) -> None:
        named = addresses or os.environ.get("QUADRIGA_COORDINATOR")
        addresses = named or DEFAULT_COORDINATOR
        text = addresses if isinstance(addresses, str) else ",".join(addresses)
        if not isinstance(credentials, Credentials):
            credentials = find_credentials(credentials, token, ca)
        self._connection = Connection(
            parse_addresses(text), credentials, outage_seconds, is_default=not named
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        job: Path | str | Mapping[str, object],
        folder: Path | str | None = None,
        overrides: Overrides = (),
        request_id: str | None = None,
    ) -> Job | Sweep:
        """Queues a job file with its folder, or a dict of the same keys with `folder`.

        With a `sweep` section it gives a Sweep. Submitting again under the same `request_id` gives
        the first job or sweep, not a second one.
        """
        # Imported here so that commands which submit nothing do not pay for YAML and tar.
        from quadriga.client.submission import prepare

        submission = prepare(job, folder, overrides)
        return (self.send_sweep if submission.spec.sweep else self.send)(submission, request_id)

    def send(self, submission: Submission, request_id: str | None = None) -> Job:
        """Queues a job that `prepare` has already checked and packed."""
        request = rpc.SubmitJobRequest(
            request_id=request_id or str(uuid.uuid4()),
            spec=spec_to_message(self._with_job_id_resolved(submission.spec)),
            bundle_digest=submission.bundle_digest,
        )
        response = self._with_bundle(
            submission, lambda: self._connection.ask(lambda stub: stub.SubmitJob, request)
        )
        return self.job(response.job.id)

    def send_sweep(self, submission: Submission, request_id: str | None = None) -> Sweep:
        """Starts a sweep that `prepare` has already checked and packed."""
        request = sweep_rpc.SubmitSweepRequest(
            request_id=request_id or str(uuid.uuid4()),
            spec=spec_to_message(self._with_job_id_resolved(submission.spec)),
            bundle_digest=submission.bundle_digest,
        )
        response = self._with_bundle(
            submission, lambda: self._connection.ask(lambda stub: stub.sweeps.SubmitSweep, request)
        )
        return self.sweep(response.sweep.id)

    def send_fork(
        self,
        id: str,
        submission: Submission,
        step: int | None = None,
        request_id: str | None = None,
    ) -> Job:
        """Queues a fork that `prepare_fork` has already checked and packed."""
        if submission.spec.sweep:
            raise InputError(
                "A fork is one job, and this has a sweep section. Add --set sweep=null, or sweep "
                f"from the job's weights with init_from: {id}."
            )
        request = rpc.ForkJobRequest(
            id=id,
            request_id=request_id or str(uuid.uuid4()),
            step=step,
            spec=spec_to_message(self._with_job_id_resolved(submission.spec)),
            bundle_digest=self.upload(submission.bundle) if submission.bundle else None,
        )
        # The coordinator copies a checkpoint before it answers.
        forked = self._connection.ask(lambda stub: stub.ForkJob, request, _TRANSFER_TIMEOUT_SECONDS)
        return self.job(forked.job.id)

    def job(self, id: str) -> Job:
        """Returns a handle on a job. An unknown id is reported at the handle's first use."""
        return Job(self, self._connection, id)

    def sweep(self, id: str) -> Sweep:
        """Returns a handle on a sweep. An unknown id is reported at the handle's first use."""
        return Sweep(self._connection, id)

    def find(self, id: str) -> Job | Sweep:
        """Returns the job or sweep with this id, or the only one whose id starts with it."""
        try:
            (job := self.job(id)).status()
            return job
        except NotFoundError as error:
            missing = error
        with contextlib.suppress(NotFoundError, UnsupportedError):
            (sweep := self.sweep(id)).summary()
            return sweep
        if not _ID_PREFIX.fullmatch(id):
            raise missing
        found: list[Job | Sweep] = [self.job(j.id) for j in self.iter_jobs() if j.id.startswith(id)]
        found += [self.sweep(s.id) for s in self.iter_sweeps() if s.id.startswith(id)]
        if len(found) > 1:
            raise InputError(f"{id} starts {listed([one.id for one in found])}. Give more of it.")
        if not found:
            raise missing
        return found[0]

    def find_job(self, id: str) -> Job:
        """Does as `find`, and refuses a sweep with the id of its best trial."""
        if isinstance(found := self.find(id), Job):
            return found
        best = found.summary().best
        advice = f"Its best trial is job {best.job_id}." if best else "No trial is complete."
        raise InputError(
            f"{found.id} is a sweep, and this needs one job. {advice} "
            f"`quadriga status {found.id}` lists its trials."
        )

    def sweeps(self, states: Iterable[str] = ()) -> list[SweepSummary]:
        """Lists all sweeps, or those in `states`, newest first, with `best` but no `trials`."""
        return list(self.iter_sweeps(states))

    def iter_sweeps(self, states: Iterable[str] = ()) -> Iterator[SweepSummary]:
        """Yields what `sweeps` lists, fetching a page at a time."""
        request = sweep_rpc.ListSweepsRequest(page_size=100)
        wanted = set(map(_state_number, states))
        with contextlib.suppress(UnsupportedError):  # An older coordinator has none.
            for page in self._connection.pages(lambda stub: stub.sweeps.ListSweeps, request):
                yield from (
                    sweep_summary(s) for s in page.sweeps if not wanted or s.state in wanted
                )

    def delete(self, id: str, *, checkpoints: bool = False) -> JobStatus:
        """Does the same as `job(id).delete()`."""
        return self.job(id).delete(checkpoints=checkpoints)

    def jobs(self, states: Iterable[str] = ()) -> list[JobStatus]:
        """Lists all jobs, or those in `states`, newest first."""
        return list(self.iter_jobs(states))

    def iter_jobs(self, states: Iterable[str] = ()) -> Iterator[JobStatus]:
        """Yields what `jobs` lists, fetching a page at a time."""
        request = rpc.ListJobsRequest(page_size=_PAGE_SIZE, states=map(_state_number, states))
        for page in self._connection.pages(lambda stub: stub.ListJobs, request):
            yield from map(job_status, page.jobs)

    def workers(self) -> list[WorkerStatus]:
        request = rpc.ListWorkersRequest(page_size=_PAGE_SIZE)
        pages = self._connection.pages(lambda stub: stub.ListWorkers, request)
        return [worker_status(worker) for page in pages for worker in page.workers]

    def drain(self, worker_id: str, *, undo: bool = False) -> WorkerStatus:
        """Makes a worker's jobs save and move away, or with `undo` puts it back in service."""
        request = rpc.DrainWorkerRequest(id=worker_id, undo=undo)
        return worker_status(self._connection.ask(lambda stub: stub.DrainWorker, request).worker)

    def bundle(self, digest: str) -> bytes:
        """Downloads a job's folder as it was submitted, as a .tar.gz file."""
        request = rpc.DownloadBundleRequest(digest=digest)
        return self._connection.call(
            lambda stub: b"".join(
                piece.chunk
                for piece in stub.DownloadBundle(request, timeout=_TRANSFER_TIMEOUT_SECONDS)
            )
        )

    def upload(self, bundle: bytes) -> str:
        """Stores a job's folder, and returns its digest."""
        from quadriga.wire.bundles.archive import CHUNK_BYTES

        def chunks() -> Iterator[rpc.UploadBundleRequest]:
            for start in range(0, len(bundle), CHUNK_BYTES):
                yield rpc.UploadBundleRequest(chunk=bundle[start : start + CHUNK_BYTES])

        return self._connection.call(
            lambda stub: stub.UploadBundle(chunks(), timeout=_TRANSFER_TIMEOUT_SECONDS).digest
        )

    def whoami(self) -> TokenStatus | None:
        """Describes this client's token, or returns None if the coordinator checks no tokens."""
        response = self._connection.ask(lambda stub: stub.access.WhoAmI, access_rpc.WhoAmIRequest())
        return token_status(response.token) if response.HasField("token") else None

    def is_own(self, job: JobStatus | SweepSummary) -> bool:
        """Tells whether this caller is known to have submitted the job, and its parents."""
        origin = job.forked_from if isinstance(job, JobStatus) else None
        if origin and origin.has_others_code:
            return False
        since = origin.root_create_time if origin else job.create_time
        return self._connection.is_callers_job(job.user, since or 0.0)

    def create_token(self, name: str, role: str = "user") -> tuple[str, TokenStatus]:
        """Generates a token, and registers it. The coordinator is sent only its hash."""
        token = new_token()
        request = access_rpc.CreateTokenRequest(
            name=check_holder(name), role=parse_role(role), sha256=token_hash(token)
        )
        response = self._connection.ask(lambda stub: stub.access.CreateToken, request)
        return token, token_status(response.token)

    def tokens(self) -> list[TokenStatus]:
        """Lists the tokens, oldest first, including revoked ones."""
        request = access_rpc.ListTokensRequest(page_size=_PAGE_SIZE)
        pages = self._connection.pages(lambda stub: stub.access.ListTokens, request)
        tokens = (token_status(token) for page in pages for token in page.tokens)
        return sorted(tokens, key=lambda token: (token.create_time or 0, token.name))

    def revoke_token(self, id: str) -> TokenStatus:
        request = access_rpc.RevokeTokenRequest(id=id)
        response = self._connection.ask(lambda stub: stub.access.RevokeToken, request)
        return token_status(response.token)

    def grant(
        self, user: str, *, priority: int | None = None, secrets: Sequence[str] = ()
    ) -> GrantStatus:
        """Lets a user's jobs take up to `priority`, and name `secrets` besides those they have."""
        request = access_rpc.AddGrantRequest(user=user, priority=priority, secrets=_names(secrets))
        return grant_status(self._connection.ask(lambda stub: stub.access.AddGrant, request).grant)

    def revoke_grant(
        self, user: str, *, priority: bool = False, secrets: Sequence[str] = ()
    ) -> GrantStatus:
        """Takes back the user's priority or some secrets, or with neither argument everything."""
        request = access_rpc.RevokeGrantRequest(
            user=user, priority=priority, secrets=_names(secrets)
        )
        response = self._connection.ask(lambda stub: stub.access.RevokeGrant, request)
        return grant_status(response.grant)

    def grants(self) -> list[GrantStatus]:
        request = access_rpc.ListGrantsRequest(page_size=_PAGE_SIZE)
        pages = self._connection.pages(lambda stub: stub.access.ListGrants, request)
        return [grant_status(grant) for page in pages for grant in page.grants]

    def _with_job_id_resolved(self, spec: JobSpec) -> JobSpec:
        """Turns a job id in `init_from` into its checkpoint folder, which a retry finds again."""
        if not spec.init_from or not JOB_ID.fullmatch(spec.init_from):
            return spec
        try:
            source = self.job(spec.init_from).status()
        except NotFoundError as error:
            raise InputError(f"init_from: {error}") from None
        if not source.checkpoint:
            raise InputError(f"init_from: job {source.id} has no checkpoint yet.")
        return dataclasses.replace(spec, init_from=source.checkpoint.rpartition("/")[0])

    def _with_bundle(self, submission: Submission, submit: Callable[[], T]) -> T:
        try:
            return submit()
        except StateError:  # The coordinator does not have this bundle yet.
            self.upload(submission.bundle)
            return submit()


def _names(secrets: Sequence[str]) -> Sequence[str]:
    return [secrets] if isinstance(secrets, str) else secrets


def _state_number(state: str) -> job_pb2.JobState.ValueType:
    known = {name.lower() for name in ("QUEUED", "RUNNING", *FINAL_STATES)}
    if state.lower() not in known:
        raise InputError(f"{state!r} is not a job's state. {suggest(state, known)}")
    return job_pb2.JobState.Value(f"JOB_STATE_{state.upper()}")
