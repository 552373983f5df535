"""Reports without JAX what only a gang on accelerators can: memory, FLOP/s and a host's probe."""

import itertools
import socket
import sys
import time

from quadriga.v1.trainer_pb2 import Launch, TrainerEvent
from quadriga.wire.transport.framing import frame, read_frame

STEP_SECONDS = 0.2
SETUP = {"flops_per_step": 8e13, "peak_flops_per_second": 1e15}
MEMORY = {"in_use_bytes": 40 * 2**30, "peak_bytes": 52 * 2**30, "limit_bytes": 60 * 2**30}

channel = socket.socket(fileno=int(sys.argv[1]))
launch = read_frame(channel.makefile("rb"), Launch)
channel.sendall(frame(TrainerEvent(started={"setup": SETUP})))
channel.sendall(frame(TrainerEvent(job_event={"kind": "JOB_EVENT_KIND_NON_FINITE", "step": 1})))
for step in itertools.count(1):
    progress = {
        "step": step,
        "steps": [{"step": step, "time": time.time(), "values": {"loss": step**-0.5}}],
        "seconds_spent": {"steps": STEP_SECONDS},
        "probe_seconds": 0.01,
        "device_memory": [MEMORY] * len(launch.assignment.devices),
    }
    channel.sendall(frame(TrainerEvent(progress=progress)))
    time.sleep(STEP_SECONDS)
