"""The storm's jobs. Two residents always train, and short visitors and sweeps come and go."""

import shutil
from pathlib import Path
from typing import NamedTuple

from quadriga.client import Job
from tests.support.waiting import wait_until

RESIDENT_STEPS = 1500
RETIRING_STEP = 700
RESIDENTS = ("elastic", "single")

_COMMON = {
    "task": "task.py:build",
    "batch_size": 16,
    "microbatch_size": 2,
    "deterministic": True,
    "optimizer": {"name": "adamw", "learning_rate": 0.003, "schedule": "cosine"},
    "eval_every": 100,
    "hang_timeout_seconds": 5,
}
KINDS = {
    "elastic": {
        "seed": 1,
        "steps": RESIDENT_STEPS,
        "resources": {"min_devices": 1, "max_devices": 4},
    },
    # It outranks the elastic job, so that it always finds a device.
    "single": {"seed": 2, "steps": RESIDENT_STEPS, "checkpoint": {"every": 5}, "priority": 1},
    "visitor": {"seed": 3, "steps": 20, "priority": -1},
    "other visitor": {"seed": 4, "steps": 20, "priority": -1},
    "third visitor": {"seed": 5, "steps": 20, "priority": -1},
}
# A sweep's trials are the visitors, so that it needs no undisturbed run of its own.
TRIAL_KINDS = {keys["seed"]: kind for kind, keys in KINDS.items() if "visitor" in kind}


class Submitted(NamedTuple):
    kind: str
    job: Job
    brake: Path


def until(condition, what):
    """Patient, and sparing with the cores."""
    return wait_until(condition, what, timeout=120, poll_seconds=0.1)


class Workload:
    def __init__(self, client, folder):
        self._client, self._folder = client, folder
        (folder / "job").mkdir()
        shutil.copy(Path(__file__).with_name("task.py"), folder / "job")
        self.acknowledged = []
        self.residents = {}
        self.sweeps = []
        self._sweep_brake = folder / "brake-sweeps"
        self.undisturbed = {kind: self.submit(kind, resources={"devices": 1}).job for kind in KINDS}
        self.finish()

    def submit(self, kind, *, braked=False, **keys):
        brake = self._folder / f"brake-{len(self.acknowledged)}"
        if braked:
            brake.touch()
        keys = _COMMON | KINDS[kind] | {"name": kind, "args": {"brake": str(brake)}} | keys
        job = self._client.submit(keys, folder=self._folder / "job")
        self.acknowledged.append(Submitted(kind, job, brake))
        return self.acknowledged[-1]

    def submit_sweep(self):
        """Its trials take turns on a spare device, and are slow enough to meet later faults."""
        self._sweep_brake.touch()
        sweep = {"parameters": {"seed": list(TRIAL_KINDS)}, "stop_early": False, "max_running": 1}
        keys = {"name": "sweep", "args": {"brake": str(self._sweep_brake)}, "priority": -2}
        keys = _COMMON | KINDS["visitor"] | keys | {"sweep": sweep}
        self.sweeps.append(self._client.submit(keys, folder=self._folder / "job"))

    def jobs_by_kind(self):
        """Each job that was acknowledged or that a sweep made, with the kind that it must equal."""
        trials = [job for sweep in self.sweeps for job in sweep.status().trials]
        made = [(TRIAL_KINDS[job.parameters["seed"]], self._client.job(job.id)) for job in trials]
        return [(kind, job) for kind, job, _ in self.acknowledged] + made

    def settle(self):
        """Returns when both residents are training, and too far from their end to reach it."""
        for kind in RESIDENTS:
            old = self.residents.get(kind)
            if old and old.job.status().step >= RETIRING_STEP:
                old.brake.unlink()
                _expect_success(old.job)
                del self.residents[kind]
        for kind in RESIDENTS:
            if kind not in self.residents:
                self.residents[kind] = self.submit(kind, braked=True)
        jobs = [resident.job for resident in self.residents.values()]
        until(lambda: all(is_training(job.status()) for job in jobs), "both residents to train")

    def finish(self):
        for submitted in self.acknowledged:
            submitted.brake.unlink(missing_ok=True)
        self._sweep_brake.unlink(missing_ok=True)
        for job in [*(submitted.job for submitted in self.acknowledged), *self.sweeps]:
            _expect_success(job)


def is_training(status):
    assert not status.has_ended, f"Job {status.id} is {status.state}: {status.error}"
    return status.state == "RUNNING" and has_stepped(status.attempts[-1])


def has_stepped(attempt):
    return attempt.last_step > attempt.restored_step


def _expect_success(job):
    status = job.wait(timeout=300)
    assert status.state == "SUCCEEDED", f"{job} is {status.state}: {status.error}"
