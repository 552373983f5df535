"""SweepService: what clients call about sweeps."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator

from quadriga.coordinator.api import bundles, checkpoints, grants, paging, validation
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.api.job_service import REFRESH_SECONDS, REMEMBERED_RESUMES
from quadriga.coordinator.api.lookup import find_own_sweep, find_sweep, find_sweep_by_request
from quadriga.coordinator.api.statuses import Context, PreconditionError
from quadriga.coordinator.api.sweep_messages import sweep_message
from quadriga.coordinator.election import Election
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.model.entities import job_state_name
from quadriga.coordinator.model.sweep import Sweep
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state import sweeps
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.sweeps import pacing
from quadriga.coordinator.wakeups import wait_at_most
from quadriga.v1 import sweep_service_pb2 as pb
from quadriga.v1 import sweep_service_pb2_grpc


class SweepService(sweep_service_pb2_grpc.SweepServiceServicer):
    def __init__(self, election: Election, settings: Settings, page_url: str) -> None:
        self._election, self._settings, self._page_url = election, settings, page_url
        self._max_queued_jobs = settings.policy.max_queued_jobs

    async def SubmitSweep(
        self, request: pb.SubmitSweepRequest, context: Context
    ) -> pb.SubmitSweepResponse:
        leader = self._election.require_leader()
        request_id, bundle, user = request.request_id, request.bundle_digest, current_caller().name
        validation.check_id("request_id", request_id)
        spec = await asyncio.to_thread(validation.completed_sweep_spec, request.spec)
        digest = validation.request_digest(pb.SubmitSweepRequest(spec=spec, bundle_digest=bundle))
        async with bundles.locked(leader, bundle):
            if sweep := await find_sweep_by_request(leader, request_id):
                validation.check_same_user(request_id, sweep, user)
                validation.check_repeat(request_id, sweep.request_digest, digest, sweep)
            else:
                grants.check_granted(leader.cluster, user, spec)
                validation.check_room_in_queue(leader.cluster, user, self._max_queued_jobs)
                sweep = sweeps.submit(
                    leader.cluster,
                    time.time(),
                    sweep_id=secrets.token_hex(6),
                    spec=spec,
                    bundle_digest=bundle,
                    request_id=request_id,
                    request_digest=digest,
                    user=user,
                )
        leader.publish()
        return pb.SubmitSweepResponse(sweep=await _durable_message(leader, sweep))

    async def GetSweep(self, request: pb.GetSweepRequest, context: Context) -> pb.GetSweepResponse:
        leader = self._election.require_leader()
        message = await _durable_message(leader, await find_sweep(leader, request.id))
        page_url = self._page_url and f"{self._page_url}#/sweeps/{message.id}"
        return pb.GetSweepResponse(sweep=message, page_url=page_url)

    async def ListSweeps(
        self, request: pb.ListSweepsRequest, context: Context
    ) -> pb.ListSweepsResponse:
        leader = self._election.require_leader()
        size = paging.page_size(request.page_size, 50, 100)
        before = paging.read_token(request.page_token, "sweeps", first=2**62)
        while True:
            ids = await leader.read(StoreReader.newest_sweep_ids, before, size + 1)
            if (found := await leader.find_sweeps(ids[:size])) or not ids:
                break
            await leader.durable()  # All were just deleted. Commit that, and query again.
        page = paging.within_page_bytes(sweep_message(each, with_trials=False) for each in found)
        response = pb.ListSweepsResponse(sweeps=page)
        if len(ids) > size or len(page) < len(found):
            response.next_page_token = paging.make_token("sweeps", found[len(page) - 1].number)
        await leader.durable()
        return response

    async def WatchSweep(
        self, request: pb.WatchSweepRequest, context: Context
    ) -> AsyncIterator[pb.WatchSweepResponse]:
        leader = self._election.require_leader()
        sweep, sent = await find_sweep(leader, request.id), None
        while True:
            change = leader.job_wakeups.next(sweep.id)
            message = await _durable_message(leader, sweep)
            # As bytes, since a value may be NaN.
            if (current := message.SerializeToString(deterministic=True)) != sent:
                yield pb.WatchSweepResponse(sweep=message)
                sent = current
            if message.HasField("end_time"):
                return
            await wait_at_most(change, REFRESH_SECONDS)

    async def CancelSweep(
        self, request: pb.CancelSweepRequest, context: Context
    ) -> pb.CancelSweepResponse:
        leader = self._election.require_leader()
        sweep = await find_own_sweep(leader, request.id)
        sweeps.cancel(leader.cluster, sweep, time.time())
        leader.publish()
        return pb.CancelSweepResponse(sweep=await _durable_message(leader, sweep))

    async def ResumeSweep(
        self, request: pb.ResumeSweepRequest, context: Context
    ) -> pb.ResumeSweepResponse:
        leader = self._election.require_leader()
        validation.check_id("request_id", request.request_id)
        sweep = await find_own_sweep(leader, request.id)
        if request.request_id not in sweep.resume_request_ids:
            _check_resumable(sweep)
            await self._prepare_to_resume(leader, sweep)
            async with bundles.locked(leader, sweep.bundle_digest):
                sweep = await find_sweep(leader, sweep.id)
                self._resume(leader, sweep, request.request_id)
        return pb.ResumeSweepResponse(sweep=await _durable_message(leader, sweep))

    async def _prepare_to_resume(self, leader: Leader, sweep: Sweep) -> None:
        for job in await leader.find_jobs([trial.job_id for trial in pacing.cut_short(sweep)]):
            validation.check_not_expired(job)
            if job.shares_checkpoints:
                await checkpoints.make_own(leader, self._settings, job)
        digest = sweep.bundle_digest
        if digest and not await leader.read(StoreReader.bundle_chunk_count, digest):
            message = f"Sweep {sweep.id} ended so long ago that its bundle is gone. Submit it anew."
            raise PreconditionError("SWEEP_EXPIRED", message)

    def _resume(self, leader: Leader, sweep: Sweep, request_id: str) -> None:
        if request_id in sweep.resume_request_ids:
            return
        _check_resumable(sweep)
        grants.check_granted(leader.cluster, sweep.user, sweep.spec)
        validation.check_room_in_queue(leader.cluster, sweep.user, self._max_queued_jobs)
        sweeps.resume(leader.cluster, sweep)
        if request_id:
            sweep.resume_request_ids = [*sweep.resume_request_ids, request_id][-REMEMBERED_RESUMES:]
        leader.publish()

    async def DeleteSweep(
        self, request: pb.DeleteSweepRequest, context: Context
    ) -> pb.DeleteSweepResponse:
        leader = self._election.require_leader()
        sweep = await find_own_sweep(leader, request.id)
        _check_has_ended(sweep)
        its_jobs = await leader.find_jobs([trial.job_id for trial in sweep.trials])
        if request.checkpoints:
            for job in its_jobs:
                await checkpoints.check_removable(job)
        # Something may have been resumed or deleted meanwhile.
        sweep = await find_sweep(leader, sweep.id)
        _check_has_ended(sweep)
        its_jobs = [kept for job in its_jobs if (kept := leader.cluster.present(job))]
        for job in its_jobs:
            validation.check_deletable(job)
        if request.checkpoints:
            validation.check_nobody_starts_from(leader.cluster, *its_jobs)
        response = pb.DeleteSweepResponse(sweep=sweep_message(sweep))
        sweeps.delete(leader.cluster, sweep, its_jobs, time.time())
        await leader.durable()
        if request.checkpoints:
            await checkpoints.remove_all(its_jobs)
        return response


def _check_has_ended(sweep: Sweep) -> None:
    if not sweep.has_ended:
        message = f"Sweep {sweep.id} is {job_state_name(sweep.state)}. Cancel it first."
        raise PreconditionError("SWEEP_NOT_ENDED", message)


def _check_resumable(sweep: Sweep) -> None:
    if not sweep.has_ended:
        state = job_state_name(sweep.state)
        message = f"Sweep {sweep.id} is {state}. Only a sweep that has ended resumes."
        raise PreconditionError("SWEEP_NOT_ENDED", message)
    if error := pacing.missing_metric_error(sweep):
        raise PreconditionError("NO_TRIALS_LEFT", f"Sweep {sweep.id} would fail again. {error}")
    if len(sweep.trials) >= sweep.settings.total and not pacing.cut_short(sweep):
        raise PreconditionError(
            "NO_TRIALS_LEFT",
            f"Sweep {sweep.id} has run all its trials. To continue one, resume it by its job's id.",
        )


async def _durable_message(leader: Leader, sweep: Sweep) -> pb.Sweep:
    message = sweep_message(sweep)
    await leader.durable()
    return message
