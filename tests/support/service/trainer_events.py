"""Messages as an agent would send them, for tests that play the agent."""

from quadriga.v1 import job_pb2, spec_pb2, trainer_pb2, worker_pb2
from quadriga.v1.agent_service_pb2 import ReconcileRequest
from quadriga.v1.trainer_pb2 import TrainerEvent
from quadriga.wire.step_blocks import StepBlock, StepRecord, from_rows, records_of


def job_spec(devices=None, **fields):
    """`devices` is a count, or a pair for an elastic job."""
    resources = dict(fields.pop("resources", {}))
    if isinstance(devices, tuple):
        resources |= {"min_devices": devices[0], "max_devices": devices[1]}
    elif devices:
        resources |= {"devices": devices}
    defaults = {"task": "lm", "steps": 100_000, "batch_size": 840 * 8}
    return spec_pb2.JobSpec(**defaults | fields, resources=resources)


def rendezvous(address):
    return TrainerEvent(rendezvous={"address": address})


def started(restored_step=0, **setup):
    checkpoint = _checkpoint(restored_step) if restored_step else None
    return TrainerEvent(
        started={"restored_step": restored_step, "checkpoint": checkpoint, "setup": setup}
    )


def steps(first, last, values=lambda step: {"loss": 1 / step}, seconds=None, **fields):
    """Steps take a tenth of a second each."""
    blocks = packed(StepRecord(step, step / 10, values(step)) for step in range(first, last + 1))
    fields = {"step": last, "phase": trainer_pb2.PHASE_TRAINING} | fields
    return TrainerEvent(progress={"blocks": blocks, "seconds_spent": seconds, **fields})


def packed(records):
    return [block.to_message() for block in from_rows(records)]


def unpacked(progresses):
    """The record of each step in these Progress messages."""
    return records_of(StepBlock.from_message(b) for progress in progresses for b in progress.blocks)


def saved(step, best=None):
    checkpoints = {"checkpoint": _checkpoint(step), "best_checkpoint": best and _checkpoint(best)}
    return TrainerEvent(saved={**checkpoints, "duration_seconds": 0.5})


def log(text):
    return TrainerEvent(log={"text": text})


def stalled():
    return TrainerEvent(stalled={"silent_seconds": 60})


def exited(outcome, detail=""):
    return TrainerEvent(exited={"outcome": f"OUTCOME_{outcome}", "detail": detail})


def _checkpoint(step):
    return job_pb2.Checkpoint(step=step, path=f"/checkpoints/{step}")


class AgentRecords:
    """What an agent keeps between calls: its trainers, and their unacknowledged events."""

    def __init__(self, worker_id, devices, incarnation=1, **info):
        info = {"platform": "cpu", "jax_version": "1"} | info
        self.info = worker_pb2.WorkerInfo(
            id=worker_id, incarnation=incarnation, device_count=devices, **info
        )
        self.version = ""
        self.assignments = {}
        self.draining = False
        self.events = {}
        self.trainers_to_hide = set()
        self._acknowledged = {}

    def add(self, job_id, *events):
        """Adds to the job's newest trainer."""
        self.events[max(key for key in self.events if key[0] == job_id)].extend(events)

    def is_alive(self, key):
        return not any(event.HasField("exited") for event in self.events[key])

    def has_news(self):
        return any(report.events for report in self.request().trainers)

    def request(self, **fields):
        fields = {"assignments_version": self.version, "draining": self.draining} | fields
        request = ReconcileRequest(worker=self.info, **fields)
        for (job_id, attempt), events in self.events.items():
            done = self._acknowledged[job_id, attempt]
            if (job_id, attempt) in self.trainers_to_hide:
                continue
            if self.is_alive((job_id, attempt)) or done < len(events):
                request.trainers.add(
                    job_id=job_id, attempt=attempt, first_sequence=done + 1, events=events[done:]
                )
        return request

    def accept(self, version, assignments, acknowledged):
        self.version = version
        self.assignments = {assignment.job_id: assignment for assignment in assignments}
        self._acknowledged |= acknowledged
        for key in self._assigned_keys() - self.events.keys():
            self.events[key], self._acknowledged[key] = [], 0

    def kill_unlisted(self):
        for key in self.events.keys() - self._assigned_keys():
            if self.is_alive(key):
                self.events[key].append(exited("STOPPED", "Killed by its agent."))

    def _assigned_keys(self):
        return {(job_id, assignment.attempt) for job_id, assignment in self.assignments.items()}
