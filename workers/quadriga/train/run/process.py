"""The trainer process: `python -m quadriga.train.run.process FD`, which an agent's launcher runs.

It imports everything, and only then waits for its Launch, so a spare one starts at once.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
from pathlib import Path

import jax

from quadriga.train.checkpoints.policy import CheckpointId
from quadriga.train.core.gang import Gang
from quadriga.train.reporting.reporter import Reporter
from quadriga.train.run import compile_cache
from quadriga.train.run.assignment import Attempt
from quadriga.train.run.attempt import run_attempt
from quadriga.train.run.ending import outcome_of
from quadriga.train.run.job_digest import job_digest, software_digest
from quadriga.train.run.legs import OutsideLegError, leg_of
from quadriga.train.run.listings import report_listings
from quadriga.train.run.profiler import Profiler
from quadriga.train.run.runtime import open_devices
from quadriga.train.run.stop_request import StopRequest
from quadriga.train.run.task_loader import hiding_torch, load_task
from quadriga.train.step.program_cache import ProgramCache
from quadriga.v1 import job_pb2, trainer_pb2
from quadriga.wire.jobs.spec_message import spec_from_message
from quadriga.wire.storage import Folder
from quadriga.wire.transport.framing import frame, read_frame


def train(
    launch: trainer_pb2.Launch, reporter: Reporter, software: str | None
) -> trainer_pb2.Exited:
    assignment = launch.assignment
    os.environ.update(launch.env)
    os.chdir(launch.working_directory)
    report_listings(Path.cwd(), lambda path: reporter.send(files_read={"paths": [path]}))
    spec = spec_from_message(assignment.spec)
    compile_cache.write_atomically(launch.compile_cache)
    store = compile_cache.open_store(launch.compile_cache)  # Before a gang turns JAX's cache off.
    gang = Gang(open_devices(launch, deterministic=spec.deterministic), assignment.rank)
    programs = ProgramCache(
        software and job_digest(software, assignment.bundle_digest, spec, gang.devices), gang, store
    )
    attempt = Attempt(
        number=assignment.attempt,
        job_id=assignment.job_id,
        leg=leg_of(assignment),
        location=Folder.at(assignment.checkpoint_location),
        history_step=assignment.history_step,
        reported=CheckpointId.parse(assignment.checkpoint.path.rpartition("/")[2]),
        programs=programs,
    )
    stop = StopRequest(signal.SIGTERM)
    try:
        with hiding_torch(spec):
            task = load_task(spec)
        programs.load_step_ahead()
        _, finished = run_attempt(task, spec, attempt, gang, reporter, stop)
    except OutsideLegError:  # The coordinator goes on with the code that is due.
        finished = True
    outcome = job_pb2.OUTCOME_SUCCEEDED if finished else job_pb2.OUTCOME_STOPPED
    return trainer_pb2.Exited(outcome=outcome)


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    software = software_digest()
    gc.freeze()  # This spares the garbage collector from walking the imported modules each time.
    inbox = link.makefile("rb")
    launch = read_frame(inbox, trainer_pb2.Launch)
    if launch is None:
        os._exit(0)

    rank, gang_size = launch.assignment.rank, launch.assignment.gang_size
    reporter = Reporter(lambda event: link.sendall(frame(event)), rank, gang_size)
    profiler = Profiler(rank, reporter)
    profiler.serve(iter(lambda: read_frame(inbox, trainer_pb2.ProfileRequest), None))
    ended_together = False
    try:
        exited = train(launch, reporter, software)
        profiler.finish()
        ended_together = True
    except BaseException as error:  # The job's own sys.exit() too.
        exited = outcome_of(error, gang_size)
        print(exited.detail, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.suppress(OSError, RuntimeError):
        reporter.send(exited=exited)
        if ended_together:
            jax.distributed.shutdown()
    # A normal exit would wait for threads that may be stuck in the job's data or a collective.
    os._exit(0 if ended_together else 1)


if __name__ == "__main__":
    main()
