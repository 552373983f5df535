"""AgentService: the one call that agents make."""

import random

import grpc

from quadriga.coordinator.api import long_poll, messages, secured_assignments, validation
from quadriga.coordinator.api.statuses import Context, StatusError, restart_clock
from quadriga.coordinator.election import Election
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.settings import Settings
from quadriga.coordinator.state import reports, workers
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.wakeups import wait_at_most
from quadriga.v1 import agent_service_pb2_grpc, worker_pb2
from quadriga.v1.agent_service_pb2 import Acknowledgement, ReconcileRequest, ReconcileResponse
from quadriga.wire.errors import InputError
from quadriga.wire.event_batching import EVENT_FORMAT

MAX_EARLIER_STEPS = 1_000

# The coordinator sends this to itself, to learn how long agents' calls queue.
PROBE = ReconcileRequest(assignments_version="probe")


class AgentService(agent_service_pb2_grpc.AgentServiceServicer):
    def __init__(self, election: Election, settings: Settings) -> None:
        self._election = election
        self._security = settings.security
        self._private_paths = secured_assignments.private_paths(settings)

    async def Reconcile(self, request: ReconcileRequest, context: Context) -> ReconcileResponse:
        if not request.HasField("worker") and request == PROBE:
            return ReconcileResponse()
        leader = self._election.require_leader()
        cluster = leader.cluster
        validation.check_worker(request.worker)
        acknowledgements = _acknowledgements(request)
        earlier_steps = await _read_earlier_steps(leader, request)
        if request.joining and workers.is_superseded(cluster, request.worker):
            # A joining agent has just started, so it is the newer, whatever its clock says.
            known = cluster.workers[request.worker.id].info
            return ReconcileResponse(incarnation_to_exceed=known.incarnation)
        _refuse_superseded(leader, request.worker)
        workers.reconcile(cluster, request, earlier_steps, leader.now())
        leader.publish()
        worker, with_its_events = cluster.workers[request.worker.id], leader.covering_commit()
        if any(r.events and r.events[-1].HasField("exited") for r in request.trainers):
            # Wait for the scheduler, so that this response can carry the next attempt.
            await leader.scheduled()
        elif request.assignments_version == workers.assignments_version(cluster, worker):
            await _hold(leader, request, context.time_remaining())
        _refuse_superseded(leader, request.worker)
        response = ReconcileResponse(
            assignments=[
                messages.assignment(job, worker) for job in workers.assigned(cluster, worker)
            ],
            assignments_version=workers.assignments_version(cluster, worker),
            acknowledgements=acknowledgements,
            event_format=EVENT_FORMAT,
        )
        if self._security:
            key = self._security.certificate.key
            for assignment in response.assignments:
                secured_assignments.complete(assignment, key, self._private_paths)
        if response.assignments_version == request.assignments_version:
            # Only the acknowledgements are new, and after a hold their events are long stored.
            await leader.committed(with_its_events)
        else:
            # Stale assignments from a deposed leader could make the agent kill a newer attempt.
            await leader.durable(confirm_lead=True)
        return response


def _acknowledgements(request: ReconcileRequest) -> list[Acknowledgement]:
    for report in request.trainers:
        if report.events and not 0 < report.first_sequence < 2**62:
            raise InputError(f"first_sequence is {report.first_sequence}. Events count from 1.")
    return [
        Acknowledgement(
            job_id=report.job_id,
            attempt=report.attempt,
            sequence=max(0, report.first_sequence + len(report.events) - 1),
        )
        for report in request.trainers
    ]


async def _read_earlier_steps(leader: Leader, request: ReconcileRequest) -> reports.EarlierSteps:
    """Reads enough history to give every metric its value at each step that a job rolls back to."""
    earlier = {}
    for job, step in reports.rollbacks(leader.cluster, request):
        await leader.durable()
        count = min(job.spec.diagnostics_every + 1, MAX_EARLIER_STEPS)
        earlier[job.id] = await leader.read(StoreReader.history_before, job.number, step, count)
        if job.training.skipped_steps:
            earlier[job.id] += await leader.read(StoreReader.skipped_after, job.number, step)
    return earlier


def _refuse_superseded(leader: Leader, info: worker_pb2.WorkerInfo) -> None:
    if workers.is_superseded(leader.cluster, info):
        message = f"A newer agent has taken the id {info.id!r}. Give each agent an id of its own."
        raise StatusError(grpc.StatusCode.ABORTED, "AGENT_SUPERSEDED", message)


async def _hold(
    leader: Leader, request: ReconcileRequest, seconds_to_deadline: float | None
) -> None:
    cluster = leader.cluster
    seconds = long_poll.hold_seconds(request, len(cluster.workers), cluster.worker_timeout_seconds)
    if not seconds:
        return
    if seconds_to_deadline is not None:
        # Answer before the deadline even if the call queued long, or its agent would reconnect.
        seconds = min(seconds, seconds_to_deadline * 0.75)
    # Jitter spreads out agents that all arrived together, as they do after a takeover.
    change = leader.worker_wakeups.next(request.worker.id)
    await wait_at_most(change, seconds * random.uniform(0.75, 1))
    restart_clock()
