"""A job folder around tiny_task.py, and checks on what such a job leaves."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import wait_until

STEPS = 200
CHECKPOINT_STEP = 80


class TinyJob:
    def __init__(self, folder):
        self.file = folder / "job/job.yaml"
        self.brake = folder / "brake"
        self.file.parent.mkdir()
        shutil.copy(Path(__file__).with_name("tiny_task.py"), self.file.with_name("task.py"))
        keys = {
            "task": "task.py:build",
            "args": {"brake": str(self.brake), "brake_after": CHECKPOINT_STEP},
            "steps": STEPS,
            "batch_size": 8,
            "microbatch_size": 2,
            "optimizer": {"name": "sgd", "learning_rate": 0.02, "momentum": 0.5},
            "checkpoint": {"every": CHECKPOINT_STEP},
            "eval_every": CHECKPOINT_STEP,
        }
        self.file.write_text(json.dumps(keys))

    def hold(self):
        """Keeps the job just past its first checkpoint until `release`."""
        self.brake.touch()
        return self

    def release(self):
        self.brake.unlink()


def wait_until_held(job):
    """Returns the job's trainers."""

    def is_held():
        status = job.status()
        assert not status.has_ended, status
        return status.checkpoint and status.step > status.checkpoint_step

    wait_until(is_held, "a step after the first checkpoint")
    lines = [line.text.split() for line in job.logs()]
    return [psutil.Process(int(words[1])) for words in lines if words[:1] == ["pid"]]


def read_history(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def arithmetic(history):
    """The part of a history that does not depend on timing."""
    names = ("step", "loss", "perplexity", "grad_norm", "learning_rate", "eval/loss")
    return [{name: row[name] for name in names if name in row} for row in history]


def assert_close(history, expected):
    assert arithmetic(history) == [pytest.approx(row, abs=1e-5) for row in arithmetic(expected)]
