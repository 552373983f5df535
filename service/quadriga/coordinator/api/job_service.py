"""JobService: what clients call."""

import copy
import reprlib
import secrets
import time
from collections.abc import AsyncIterator

import grpc

from quadriga.coordinator.access.authorizer import ForbiddenError
from quadriga.coordinator.api import (
    bundles,
    checkpoints,
    forking,
    grants,
    lineage,
    media,
    messages,
    paging,
    validation,
)
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.api.lookup import (
    find_by_prefix,
    find_by_request,
    find_job,
    find_own_job,
    find_sweep,
    newest_jobs,
    with_its_sweep,
)
from quadriga.coordinator.api.statuses import Context, StatusError
from quadriga.coordinator.election import Election
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.model.entities import Job
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state import bundle_changes, jobs, profiles, workers
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.wakeups import wait_at_most
from quadriga.v1 import job_pb2, job_service_pb2_grpc
from quadriga.v1 import job_service_pb2 as pb
from quadriga.wire.errors import InputError
from quadriga.wire.security.tokens import Role

# A stream sends a change of state at once. Progress, logs and queue positions wait this long.
REFRESH_SECONDS = 0.25
REMEMBERED_RESUMES = 20


class JobService(job_service_pb2_grpc.JobServiceServicer):
    def __init__(self, election: Election, settings: Settings, page_url: str) -> None:
        """`page_url` is empty if the coordinator cannot know how its clients reach the page."""
        self._page_url = page_url
        self._election, self._settings = election, settings
        self._checkpoint_root = settings.checkpoint_root
        self._home = str(settings.home or "")
        self._max_queued_jobs = settings.policy.max_queued_jobs

    async def UploadBundle(
        self, request_iterator: AsyncIterator[pb.UploadBundleRequest], context: Context
    ) -> pb.UploadBundleResponse:
        digest = await bundles.receive(self._election.require_leader(), request_iterator)
        return pb.UploadBundleResponse(digest=digest)

    async def DownloadBundle(
        self, request: pb.DownloadBundleRequest, context: Context
    ) -> AsyncIterator[pb.DownloadBundleResponse]:
        leader = self._election.require_leader()
        validation.check_digest("digest", request.digest)
        in_use = (job.bundle_to_run for job in leader.cluster.running.values())
        if current_caller().role is Role.WORKER and request.digest not in in_use:
            raise ForbiddenError("A worker may fetch only the bundles of running jobs.")
        if not (count := await leader.read(StoreReader.bundle_chunk_count, request.digest)):
            raise bundles.missing(grpc.StatusCode.NOT_FOUND, request.digest)
        for position in range(count):
            chunk = await leader.read(StoreReader.bundle_chunk, request.digest, position)
            yield pb.DownloadBundleResponse(chunk=chunk)

    async def SubmitJob(
        self, request: pb.SubmitJobRequest, context: Context
    ) -> pb.SubmitJobResponse:
        leader = self._election.require_leader()
        validation.check_id("request_id", request.request_id)
        spec, bundle = validation.completed_spec(request.spec), request.bundle_digest
        digest = validation.request_digest(pb.SubmitJobRequest(spec=spec, bundle_digest=bundle))
        user = current_caller().name
        async with bundles.locked(leader, bundle):
            if job := await find_by_request(leader, request.request_id):
                validation.check_same_user(request.request_id, job, user)
                validation.check_repeat(request.request_id, job.request_digest, digest, job)
            else:
                grants.check_granted(leader.cluster, user, spec)
                validation.check_room_in_queue(leader.cluster, user, self._max_queued_jobs)
                job_id = secrets.token_hex(6)
                job = jobs.submit(
                    leader.cluster,
                    time.time(),
                    job_id=job_id,
                    spec=spec,
                    checkpoint_location=f"{self._checkpoint_root}/{job_id}",
                    bundle_digest=bundle,
                    request_id=request.request_id,
                    request_digest=digest,
                    user=user,
                    home=self._home,
                )
        await leader.scheduled_if_quick()
        return pb.SubmitJobResponse(job=await _durable_message(leader, job))

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        leader = self._election.require_leader()
        message = await _durable_message(leader, await find_job(leader, request.id))
        page_url = self._page_url and f"{self._page_url}#/jobs/{message.id}"
        return pb.GetJobResponse(job=message, page_url=page_url)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        leader = self._election.require_leader()
        size, states = paging.page_size(request.page_size, 50, 1_000), sorted(set(request.states))
        query = ["jobs", states, request.sweep_id]
        if request.sweep_id:
            await find_sweep(leader, request.sweep_id)
            await leader.durable()  # Trials that the caller has heard of are then in the database.
        before = paging.read_token(request.page_token, query, first=2**62)
        found, has_more = await newest_jobs(leader, before, states, size, request.sweep_id)
        now = time.time()
        described = (messages.job_message(leader.cluster, job, now) for job in found)
        page = paging.within_page_bytes(described)
        # A job's state may have changed since the query.
        response = pb.ListJobsResponse(jobs=[v for v in page if not states or v.state in states])
        if has_more or len(page) < len(found):
            last = found[len(page) - 1].number
            response.next_page_token = paging.make_token(query, last)
        await leader.durable()
        return response

    async def CancelJob(
        self, request: pb.CancelJobRequest, context: Context
    ) -> pb.CancelJobResponse:
        leader = self._election.require_leader()
        job = await find_own_job(leader, request.id)
        jobs.cancel(leader.cluster, job, time.time())
        leader.publish()
        return pb.CancelJobResponse(job=await _durable_message(leader, job))

    async def ResumeJob(
        self, request: pb.ResumeJobRequest, context: Context
    ) -> pb.ResumeJobResponse:
        leader = self._election.require_leader()
        validation.check_id("request_id", request.request_id)
        async with bundles.locked(leader, request.bundle_digest):
            job = await find_own_job(leader, request.id)
            if job.shares_checkpoints:
                validation.resumed_spec(job, request)  # Refuse a bad request before a long copy.
                job = await checkpoints.make_own(leader, self._settings, job)
            self._resume(leader, await with_its_sweep(leader, job), request)
        await leader.scheduled()
        return pb.ResumeJobResponse(job=await _durable_message(leader, job))

    def _resume(self, leader: Leader, job: Job, request: pb.ResumeJobRequest) -> None:
        digest = validation.request_digest(request)
        if first_digest := job.resume_requests.get(request.request_id):
            validation.check_repeat(request.request_id, first_digest, digest, job)
            return
        spec = validation.resumed_spec(job, request)
        grants.check_granted(leader.cluster, job.user, spec)
        validation.check_room_in_queue(leader.cluster, job.user, self._max_queued_jobs)
        jobs.resume(leader.cluster, job, spec, time.time())
        job.allows_changed_data = request.allow_changed_data
        if request.bundle_digest:
            bundle_changes.change_bundle(job, request.bundle_digest, request.new_files)
        if request.request_id:
            requests = [*job.resume_requests.items(), (request.request_id, digest)]
            job.resume_requests = dict(requests[-REMEMBERED_RESUMES:])

    async def ForkJob(self, request: pb.ForkJobRequest, context: Context) -> pb.ForkJobResponse:
        leader = self._election.require_leader()
        job = await forking.fork(leader, self._settings, request)
        await leader.scheduled_if_quick()
        return pb.ForkJobResponse(job=await _durable_message(leader, job))

    async def ProfileJob(
        self, request: pb.ProfileJobRequest, context: Context
    ) -> pb.ProfileJobResponse:
        leader = self._election.require_leader()
        job = await find_own_job(leader, request.id)
        if not (profile := profiles.of_request(job, request.request_id)):
            validation.check_can_profile(job, request)
            profile = profiles.begin(leader.cluster, job, request.request_id, request.steps)
            leader.publish()
        response = pb.ProfileJobResponse(
            done=profiles.is_over(job, profile),
            path=profiles.path(job, profile),
            error=profiles.error(job, profile),
        )
        await leader.durable()
        return response

    async def DeleteJob(
        self, request: pb.DeleteJobRequest, context: Context
    ) -> pb.DeleteJobResponse:
        leader = self._election.require_leader()
        job = await find_own_job(leader, request.id)
        if request.checkpoints and job.has_ended:
            await checkpoints.check_removable(job)
            job = await find_job(leader, job.id)  # It may have been resumed or deleted meanwhile.
        job = await with_its_sweep(leader, job)
        if request.checkpoints and job.has_ended:
            validation.check_nobody_starts_from(leader.cluster, job)
        validation.check_deletable(job)
        jobs.delete(leader.cluster, job, time.time())
        leader.publish()
        response = pb.DeleteJobResponse(job=await _durable_message(leader, job))
        if request.checkpoints:
            await checkpoints.remove(job)
        return response

    async def WatchJob(
        self, request: pb.WatchJobRequest, context: Context
    ) -> AsyncIterator[pb.WatchJobResponse]:
        leader = self._election.require_leader()
        job, sent = await find_job(leader, request.id), None
        while True:
            change = leader.job_wakeups.next(job.id)
            message = await _durable_message(leader, job)
            if (current := _without_timings(message)) != sent:
                yield pb.WatchJobResponse(job=message)
                sent = current
            if message.HasField("end_time"):
                return
            await wait_at_most(change, REFRESH_SECONDS)

    async def StreamLogs(
        self, request: pb.StreamLogsRequest, context: Context
    ) -> AsyncIterator[pb.StreamLogsResponse]:
        leader = self._election.require_leader()
        job, sequence = await find_job(leader, request.id), max(0, request.after_sequence)
        validation.check_not_expired(job)
        while True:
            change = leader.job_wakeups.next(job.id)
            newest, has_ended = job.log_sequence, job.has_ended
            await leader.durable()
            while sequence < newest and (
                lines := await leader.read(StoreReader.log, job.number, sequence)
            ):
                yield pb.StreamLogsResponse(lines=lines)
                sequence = lines[-1].sequence
            if has_ended or not request.follow:
                return
            await wait_at_most(change, REFRESH_SECONDS)

    async def ListMetrics(
        self, request: pb.ListMetricsRequest, context: Context
    ) -> pb.ListMetricsResponse:
        leader = self._election.require_leader()
        size = paging.page_size(request.page_size, 1_000, 10_000)
        if request.max_points < 0:
            raise InputError(f"max_points is {request.max_points}. Give 0 for every step, or more.")
        if request.max_points and request.as_blocks:
            raise InputError("as_blocks gives every step. Leave it out, or leave out max_points.")
        job = await find_job(leader, request.id)
        validation.check_not_expired(job)
        # The newest step is fixed on the first page, or later pages would be spaced otherwise.
        query = ["metrics", job.id, request.after_step, request.max_points]
        newest, done = paging.read_token(request.page_token, query, first=[job.training.step, 0])
        wanted = paging.evenly_spaced(max(0, request.after_step), newest, request.max_points)
        await leader.durable()
        page = wanted[done : done + size]
        if request.as_blocks:
            blocks, count = await leader.read(StoreReader.history_blocks, job.number, page)
            response = pb.ListMetricsResponse(blocks=blocks)
        else:
            steps, count = await leader.read(StoreReader.history, job.number, page)
            response = pb.ListMetricsResponse(steps=steps)
        if done + count < len(wanted):
            response.next_page_token = paging.make_token(query, [newest, done + count])
        return response

    async def GetLineage(
        self, request: pb.GetLineageRequest, context: Context
    ) -> AsyncIterator[pb.GetLineageResponse]:
        leader = self._election.require_leader()
        job = await find_by_prefix(leader, request.id)
        legs = list(lineage.leg_messages(job))  # Before any wait, so that they fit the job.
        yield pb.GetLineageResponse(job=await _durable_message(leader, job))
        for leg in legs:
            yield pb.GetLineageResponse(leg=leg)

    async def ListMedia(
        self, request: pb.ListMediaRequest, context: Context
    ) -> pb.ListMediaResponse:
        return await media.list_media(self._election.require_leader(), request)

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        leader = self._election.require_leader()
        size, known = paging.page_size(request.page_size, 50, 1_000), leader.cluster.workers
        after = paging.read_token(request.page_token, "workers", first="")
        rest, now = sorted(id_ for id_ in known if id_ > after), time.time()
        described = (messages.worker_message(known[id_], now) for id_ in rest[:size])
        page = paging.within_page_bytes(described)
        response = pb.ListWorkersResponse(workers=page)
        if len(page) < len(rest):
            response.next_page_token = paging.make_token("workers", page[-1].info.id)
        await leader.durable()
        return response

    async def DrainWorker(
        self, request: pb.DrainWorkerRequest, context: Context
    ) -> pb.DrainWorkerResponse:
        leader = self._election.require_leader()
        if not (worker := leader.cluster.workers.get(request.id)):
            message = f"There is no worker {reprlib.repr(request.id)}. See `quadriga workers`."
            raise StatusError(grpc.StatusCode.NOT_FOUND, "WORKER_NOT_FOUND", message)
        if request.undo:
            workers.undrain(leader.cluster, worker)
        else:
            workers.drain(leader.cluster, worker, time.time())
        await leader.scheduled()
        response = pb.DrainWorkerResponse(worker=messages.worker_message(worker, time.time()))
        await leader.durable()
        return response


async def _durable_message(leader: Leader, job: Job) -> job_pb2.Job:
    message = messages.job_message(leader.cluster, job, time.time())
    await leader.durable()
    return message


def _without_timings(message: job_pb2.Job) -> bytes:
    """Serializes the job without the figures that change with time alone."""
    stable = copy.deepcopy(message)
    stable.ClearField("seconds_spent")
    stable.ClearField("goodput")
    return stable.SerializeToString(deterministic=True)
