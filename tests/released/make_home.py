"""Writes home.tar.xz. Run it with the Python of an installation of commit 33bcbf7.

The archive holds a job's folder, and the home in which `quadriga run` trained it twice: to its
end, and from those weights until `run` was killed a few steps after a checkpoint.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from quadriga.client import Client

ROOT = Path("/tmp/quadriga-0.1.0/project")
TASK = """\
import json
import os
import time

import numpy as np

from quadriga.train import Task


def build():
    with open("config.json") as file:
        target = json.load(file)["target"]
    print("the target is", target)

    def train_data(step, indices):
        if step > 6 and "HOLD" in os.environ:
            time.sleep(600)
        return {"y": np.full(len(indices), target, np.float32)}

    return Task(lambda rng: {"w": np.zeros(())}, lambda m, y: ((m["w"] - y) ** 2).mean(), \
train_data)
"""
JOB = """\
task: task.py:build
steps: 10
batch_size: 2
optimizer: {name: sgd, learning_rate: 0.05}
checkpoint: {every: 4, keep: 1}
"""


def anonymous(entry):
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def main():
    job, home = ROOT / "job", ROOT / "home"
    job.mkdir(parents=True)
    for name, text in {"task.py": TASK, "job.yaml": JOB, "config.json": '{"target": 1.0}'}.items():
        (job / name).write_text(text)
    run = [sys.executable, "-P", "-m", "quadriga.cli", "run", job / "job.yaml", "--home", home]
    run += ["--cpu-devices", "1", "--json"]
    first = json.loads(subprocess.check_output(run))
    run += ["--set", f"init_from={first['id']}"]
    held = os.environ | {"HOLD": "1"}
    with subprocess.Popen(run, env=held, stderr=subprocess.PIPE, text=True) as second:
        id = next(said[1] for line in second.stderr if (said := re.match(r"Sub.* job (\w+)", line)))
        with Client((home / "run.lock").read_text()) as client:
            next(now for now in client.job(id).watch() if now.checkpoint and now.step == 6)
        second.kill()
    time.sleep(5)  # Its coordinator and worker leave.
    shutil.rmtree(home / "compile-cache", ignore_errors=True)
    with tarfile.open(Path(__file__).with_name("home.tar.xz"), "w:xz") as archive:
        for folder in (job, home):
            archive.add(folder, folder.name, filter=anonymous)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
