"""A handle on one submitted sweep."""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Iterable, Iterator

from quadriga.client.connection import Connection, Stub
from quadriga.client.records import JobStatus, job_status
from quadriga.client.sweep_records import SweepStatus, SweepSummary, sweep_summary, with_jobs
from quadriga.v1 import sweep_service_pb2 as rpc
from quadriga.v1.job_service_pb2 import ListJobsRequest, ListJobsResponse

_PAGE_SIZE = 1_000
_CALL_TIMEOUT_SECONDS = 60.0
# The checkpoints of many trials take long to remove.
_CHECKPOINT_TIMEOUT_SECONDS = 1800.0


class Sweep:
    def __init__(self, connection: Connection, id: str) -> None:
        self._connection = connection
        self.id = id

    def __repr__(self) -> str:
        return f"Sweep({self.id!r})"

    def status(self) -> SweepStatus:
        return self._with_jobs(self.summary())

    def summary(self) -> SweepSummary:
        """Returns the ranking without the trials' whole jobs, which is far less to fetch."""
        return sweep_summary(self._get().sweep)

    def page_url(self) -> str | None:
        """Returns the address of the sweep's web page, if the coordinator knows it."""
        return self._get().page_url or None

    def wait(self, timeout: float | None = None) -> SweepStatus:
        """Returns the final status, even a failure. Raises TimeoutError after `timeout` seconds."""
        final = next(summary for summary in self.watch_summary(timeout) if summary.has_ended)
        return self._with_jobs(final, through_outage=True)

    def watch(self, timeout: float | None = None) -> Iterator[SweepStatus]:
        """Yields the status at once and as it changes, up to and including the final one."""
        for summary in self.watch_summary(timeout):
            yield self._with_jobs(summary, through_outage=True)

    def watch_summary(self, timeout: float | None = None) -> Iterator[SweepSummary]:
        """Does as `watch`, without the trials' whole jobs."""
        request = rpc.WatchSweepRequest(id=self.id)
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def open_stream(stub: Stub) -> Iterable[rpc.WatchSweepResponse]:
            if deadline == math.inf:
                return stub.sweeps.WatchSweep(request)
            # Allow time for one answer, so that a timeout of 0 still sees a sweep that has ended.
            return stub.sweeps.WatchSweep(request, timeout=max(deadline - time.monotonic(), 0.5))

        try:
            responses = self._connection.stream(open_stream, through_outage=True, deadline=deadline)
            for response in responses:
                yield sweep_summary(response.sweep)
        except TimeoutError:
            raise TimeoutError(f"Sweep {self.id} has not ended after {timeout:g} s.") from None

    def cancel(self) -> SweepStatus:
        """Asks its trials to save and stop, and starts no more. `wait` returns once they have."""
        request = rpc.CancelSweepRequest(id=self.id)
        response = self._connection.ask(lambda stub: stub.sweeps.CancelSweep, request)
        return self._with_jobs(sweep_summary(response.sweep))

    def resume(self) -> SweepStatus:
        """Continues a sweep that was cancelled or has failed, and the trials that it cut short."""
        request = rpc.ResumeSweepRequest(id=self.id, request_id=str(uuid.uuid4()))
        response = self._connection.ask(
            lambda stub: stub.sweeps.ResumeSweep, request, _CHECKPOINT_TIMEOUT_SECONDS
        )
        return self._with_jobs(sweep_summary(response.sweep))

    def delete(self, *, checkpoints: bool = False) -> SweepStatus:
        """Removes a sweep that has ended, with its trials, and returns its last status."""
        jobs = self._jobs()
        request = rpc.DeleteSweepRequest(id=self.id, checkpoints=checkpoints)
        response = self._connection.ask(
            lambda stub: stub.sweeps.DeleteSweep, request, _CHECKPOINT_TIMEOUT_SECONDS
        )
        return with_jobs(sweep_summary(response.sweep), jobs)

    def _get(self) -> rpc.GetSweepResponse:
        request = rpc.GetSweepRequest(id=self.id)
        return self._connection.ask(lambda stub: stub.sweeps.GetSweep, request)

    def _with_jobs(self, summary: SweepSummary, *, through_outage: bool = False) -> SweepStatus:
        return with_jobs(summary, self._jobs(through_outage=through_outage))

    def _jobs(self, *, through_outage: bool = False) -> list[JobStatus]:
        request = ListJobsRequest(sweep_id=self.id, page_size=_PAGE_SIZE)

        def pages(stub: Stub) -> Iterator[ListJobsResponse]:
            while True:
                yield (page := stub.ListJobs(request, timeout=_CALL_TIMEOUT_SECONDS))
                if not page.next_page_token:
                    return
                request.page_token = page.next_page_token

        found = self._connection.stream(pages, through_outage=through_outage)
        return [job_status(job) for page in found for job in page.jobs]
