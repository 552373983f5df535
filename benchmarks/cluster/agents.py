"""Simulated agents: the real agent's link over real gRPC, and trainers that only report."""

import argparse
import asyncio
import contextlib
import gc
import random
import resource
import time
from pathlib import Path

import numpy as np

from quadriga.agent.coordinator_client import CoordinatorClient
from quadriga.v1 import job_pb2, trainer_pb2, worker_pb2
from quadriga.v1.agent_service_pb2 import ReconcileRequest, ReconcileResponse, TrainerReport
from quadriga.v1.trainer_pb2 import Assignment, TrainerEvent
from quadriga.wire.event_batching import is_urgent
from quadriga.wire.security.credentials import Credentials, find_credentials

DEVICES = 8
STEP_SECONDS = 1.0
# Both ends of every TLS handshake run on this machine's cores.
JOINS_PER_SECOND = 100
LAYERS = 4
STEP_VALUES = {"loss": 2.0, "perplexity": 7.4, "grad_norm": 1.0, "learning_rate": 1e-3} | {
    f"grad_norm/blocks/{layer}": 0.5 for layer in range(LAYERS)
}
_PACKED_VALUES = np.array([*STEP_VALUES.values()], "<f4").tobytes()


def progress(steps: range, *, with_metrics: bool = True) -> TrainerEvent:
    times, values = np.full(len(steps), time.time()).tobytes(), _PACKED_VALUES * len(steps)
    block = job_pb2.StepBlock(first_step=steps[0], times=times, names=STEP_VALUES, floats=values)
    return TrainerEvent(
        progress=trainer_pb2.Progress(
            step=steps[-1],
            phase=trainer_pb2.PHASE_TRAINING,
            blocks=[block] if with_metrics else [],
            seconds_spent={"steps": STEP_SECONDS * len(steps)},
        )
    )


def evaluation(step: int, loss: float) -> job_pb2.StepBlock:
    """A step that also has an evaluation's loss."""
    return job_pb2.StepBlock(
        first_step=step,
        times=np.full(1, time.time()).tobytes(),
        names=[*STEP_VALUES, "eval/loss"],
        floats=_PACKED_VALUES + np.float32(loss).tobytes(),
    )


class Trainer:
    def __init__(self, assignment: Assignment, client: CoordinatorClient) -> None:
        self._client, self._rank, self._steps = client, assignment.rank, assignment.spec.steps
        self.report = TrainerReport(
            job_id=assignment.job_id, attempt=assignment.attempt, first_sequence=1
        )
        self._eval_every, self._final_loss = assignment.spec.eval_every, random.uniform(1, 2)
        self.has_exited = False
        if assignment.rank == 0:
            self.report.events.add(started=trainer_pb2.Started())
        self._timer = asyncio.get_running_loop().call_later(STEP_SECONDS, self._step, 1)

    def exit(self, outcome: "job_pb2.Outcome.ValueType") -> None:
        if not self.has_exited:
            self.has_exited = True
            self._timer.cancel()
            self.report.events.add(exited=trainer_pb2.Exited(outcome=outcome))
            self._client.report_soon(is_urgent=True)

    def acknowledge(self, sequence: int) -> None:
        del self.report.events[: sequence + 1 - self.report.first_sequence]
        self.report.first_sequence = sequence + 1

    def _step(self, step: int) -> None:
        event = progress(range(step, step + 1), with_metrics=self._rank == 0)
        if self._rank == 0 and self._eval_every and step % self._eval_every == 0:
            event.progress.blocks[0].CopyFrom(evaluation(step, self._final_loss + 1 / step))
        self.report.events.append(event)
        self._client.report_soon(is_urgent=is_urgent(event))
        self._timer = asyncio.get_running_loop().call_later(STEP_SECONDS, self._step, step + 1)
        if step == self._steps:
            self.exit(job_pb2.OUTCOME_SUCCEEDED)


class Agent:
    def __init__(self, address: str, credentials: Credentials, worker_id: str) -> None:
        self._client = CoordinatorClient([address], credentials)
        self._info = worker_pb2.WorkerInfo(
            id=worker_id, incarnation=1, platform="gpu", device_count=DEVICES
        )
        self._trainers: dict[tuple[str, int], Trainer] = {}
        self._version = ""

    async def run(self) -> None:
        while True:
            request = ReconcileRequest(
                worker=self._info,
                trainers=[trainer.report for trainer in self._trainers.values()],
                assignments_version=self._version if self._client.is_connected else "",
            )
            if response := await self._client.reconcile(request):
                self._accept(response)

    def _accept(self, response: ReconcileResponse) -> None:
        self._version = response.assignments_version
        for done in response.acknowledgements:
            self._trainers[done.job_id, done.attempt].acknowledge(done.sequence)
        assigned = {(a.job_id, a.attempt): a for a in response.assignments}
        for key in assigned.keys() - self._trainers.keys():
            self._trainers[key] = Trainer(assigned[key], self._client)
        for key, trainer in list(self._trainers.items()):
            if key not in assigned or assigned[key].stop:
                trainer.exit(job_pb2.OUTCOME_STOPPED)
            if key not in assigned and not trainer.report.events:
                del self._trainers[key]


async def simulate(address: str, credentials: Credentials, count: int, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            for number in range(count):
                tasks.create_task(Agent(address, credentials, f"host-{number}").run())
                await asyncio.sleep(1 / JOINS_PER_SECOND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int, help="of a coordinator on 127.0.0.1")
    parser.add_argument("--credentials", type=Path, required=True)
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.set_threshold(50_000, 10, 100)
    credentials = find_credentials(options.credentials, None, None)
    asyncio.run(simulate(f"127.0.0.1:{options.port}", credentials, options.count, options.seconds))


if __name__ == "__main__":
    main()
