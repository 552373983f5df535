"""A handle on one submitted job."""

from __future__ import annotations

import dataclasses
import math
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quadriga.client.connection import Connection
from quadriga.client.errors import StateError
from quadriga.client.media import Media, media_record
from quadriga.client.records import JobStatus, LogLine, history_row, job_status, log_line
from quadriga.v1 import job_service_pb2 as rpc
from quadriga.v1 import spec_pb2
from quadriga.v1.job_service_pb2_grpc import JobServiceStub
from quadriga.wire.bundles.read_sets import with_names
from quadriga.wire.errors import InputError
from quadriga.wire.jobs import schema
from quadriga.wire.jobs.spec import MAX_COUNT, ResourceSpec
from quadriga.wire.jobs.stored_precision import with_stored_precision

if TYPE_CHECKING:
    from quadriga.client.client import Client
    from quadriga.client.diff.report import JobDiff

_PAGE_SIZE = 5_000
# Large checkpoints take long to remove, or to copy for a job in a copied home.
_CHECKPOINT_TIMEOUT_SECONDS = 1800.0
_PROFILE_POLL_SECONDS = 0.25


class Job:
    def __init__(self, client: Client, connection: Connection, id: str) -> None:
        self._client, self._connection = client, connection
        self.id = id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> JobStatus:
        return job_status(self._get().job)

    def page_url(self) -> str | None:
        """Returns the address of the job's web page, if the coordinator knows it."""
        return self._get().page_url or None

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Returns the final status, even a failure. Raises TimeoutError after `timeout` seconds."""
        return next(status for status in self.watch(timeout) if status.has_ended)

    def watch(self, timeout: float | None = None) -> Iterator[JobStatus]:
        """Yields the status at once and at every change, up to and including the final one."""
        request = rpc.WatchJobRequest(id=self.id)
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def open_stream(stub: JobServiceStub) -> Iterable[rpc.WatchJobResponse]:
            if deadline == math.inf:
                return stub.WatchJob(request)
            # Allow time for one answer, so that a timeout of 0 still sees a job that has ended.
            return stub.WatchJob(request, timeout=max(deadline - time.monotonic(), 0.5))

        try:
            responses = self._connection.stream(open_stream, through_outage=True, deadline=deadline)
            for response in responses:
                yield job_status(response.job)
        except TimeoutError:
            raise TimeoutError(f"Job {self.id} has not ended after {timeout:g} s.") from None

    def logs(self, follow: bool = False, *, after: int = 0) -> Iterator[LogLine]:
        """Yields the lines numbered above `after`. With `follow`, it goes on until the job ends."""
        request = rpc.StreamLogsRequest(id=self.id, after_sequence=after, follow=follow)
        stream = self._connection.stream
        for response in stream(lambda stub: stub.StreamLogs(request), through_outage=follow):
            for line in response.lines:
                request.after_sequence = line.sequence
                yield log_line(line)

    def metrics(self, *, after_step: int = 0, max_points: int = 0) -> list[dict[str, float]]:
        """Returns one dict per step, in order. `max_points` downsamples a long history evenly."""
        return list(self.iter_metrics(after_step=after_step, max_points=max_points))

    def iter_metrics(
        self, *, after_step: int = 0, max_points: int = 0
    ) -> Iterator[dict[str, float]]:
        """Yields what `metrics` returns, fetching a page at a time."""
        request = rpc.ListMetricsRequest(
            id=self.id, page_size=_PAGE_SIZE, after_step=after_step, max_points=max_points
        )
        for page in self._connection.pages(lambda stub: stub.ListMetrics, request):
            yield from map(history_row, page.steps)

    def media(self, name: str = "", *, step: int | None = None, after_step: int = 0) -> list[Media]:
        """Returns the images and texts of its evaluations by step, of one `name` or of all."""
        return list(self.iter_media(name, step=step, after_step=after_step))

    def iter_media(
        self, name: str = "", *, step: int | None = None, after_step: int = 0
    ) -> Iterator[Media]:
        """Yields what `media` returns, fetching a page at a time."""
        request = rpc.ListMediaRequest(id=self.id, name=name, step=step, after_step=after_step)
        for page in self._connection.pages(lambda stub: stub.ListMedia, request):
            yield from map(media_record, page.media)

    def cancel(self) -> JobStatus:
        """Asks the job to save and stop. `wait` returns once it has."""
        request = rpc.CancelJobRequest(id=self.id)
        return job_status(self._connection.ask(lambda stub: stub.CancelJob, request).job)

    def profile(self, steps: int = 10) -> str:
        """Traces the running job on every host, and returns the trace's folder or URL."""
        request = rpc.ProfileJobRequest(id=self.id, steps=steps, request_id=str(uuid.uuid4()))
        while True:
            response = self._connection.ask(lambda stub: stub.ProfileJob, request)
            if response.error:
                raise StateError(f"Job {self.id} could not be profiled. {response.error}")
            if response.done:
                return response.path
            time.sleep(_PROFILE_POLL_SECONDS)

    def delete(self, *, checkpoints: bool = False) -> JobStatus:
        """Removes a job that has ended, and returns its last status."""
        request = rpc.DeleteJobRequest(id=self.id, checkpoints=checkpoints)
        response = self._connection.ask(
            lambda stub: stub.DeleteJob, request, _CHECKPOINT_TIMEOUT_SECONDS
        )
        return job_status(response.job)

    def resume(
        self,
        steps: int | None = None,
        *,
        epochs: float | None = None,
        resources: Mapping[str, object] | None = None,
        allow_changed_data: bool = False,
        overrides: Sequence[str] | Mapping[str, object] = (),
        bundle_digest: str = "",
        new_files: Iterable[str] = (),
    ) -> JobStatus:
        """Queues a job that has ended, with more `steps` or `epochs`, or on other `resources`.

        `overrides` may change parallelism, precision, microbatch_size and deterministic.
        `bundle_digest` and `new_files` are for `quadriga run`; see ResumeJobRequest.
        """
        request = rpc.ResumeJobRequest(
            id=self.id,
            steps=steps,
            epochs=epochs,
            request_id=str(uuid.uuid4()),
            allow_changed_data=allow_changed_data,
            bundle_digest=bundle_digest,
            new_files=with_names([], new_files),
        )
        if overrides:
            from quadriga.wire.jobs.job_file import step_settings  # It loads YAML.

            settings = dataclasses.asdict(step_settings(self.status().spec, overrides))
            request.step_settings.CopyFrom(spec_pb2.StepSettings(**with_stored_precision(settings)))
        if resources is not None:
            checked = schema.read(ResourceSpec, resources, "resources.")
            request.resources.CopyFrom(spec_pb2.ResourceSpec(**dataclasses.asdict(checked)))
        response = self._connection.ask(
            lambda stub: stub.ResumeJob, request, _CHECKPOINT_TIMEOUT_SECONDS
        )
        return job_status(response.job)

    def fork(
        self,
        step: int | None = None,
        *,
        job: Path | str | Mapping[str, object] | None = None,
        folder: Path | str | None = None,
        overrides: Sequence[str] | Mapping[str, object] = (),
        request_id: str | None = None,
    ) -> Job:
        """Queues a new job with this one's whole state and history after `step`.

        `job` and `folder` bring other settings and code, as for `Client.submit`. By default the
        step is the newest, or for a job that diverged, one from before that.
        """
        from quadriga.client.forking import prepare_fork  # It loads YAML and tar.

        if step is not None and (type(step) is not int or not 0 <= step <= MAX_COUNT):
            raise InputError(f"step is {step!r}. Give the number of a step.")
        submission = prepare_fork(self.status(), job, folder, overrides)
        return self._client.send_fork(self.id, submission, step, request_id)

    def diff(self, other: Job | str, *, tolerance: float | None = None) -> JobDiff:
        """Compares its settings, code, versions and history with another job's.

        Either id may be cut short, and `other` may be of another client. The histories count as
        parted where a metric differs by the share `tolerance`.
        """
        from quadriga.client.diff.comparing import Side, compare  # It loads NumPy and tar.

        jobs = self, self._client.job(other) if isinstance(other, str) else other
        a, b = (Side(job._client, job._connection, job.id) for job in jobs)
        return compare(a, b, tolerance)

    def _get(self) -> rpc.GetJobResponse:
        return self._connection.ask(lambda stub: stub.GetJob, rpc.GetJobRequest(id=self.id))
