"""Run with release 0.1.0 on the path. Records what its checkpoints would say of some data."""

import json
from pathlib import Path

import numpy as np

from quadriga.train import Task

JOB = {"task": "task.py:build", "steps": 1, "batch_size": 4}


class Flipped:
    def __init__(self, chance, label):
        self.chance, self.label = chance, label

    def __len__(self):
        return 100

    def __getitem__(self, index):
        sign = -1 if np.random.rand() < self.chance else 1
        return {"x": sign * (index + 1.0), "y": index + self.label}


def tasks(label=0):
    data = {
        "arrays": {"x": np.sin(np.arange(100.0)), "y": np.arange(100) + label},
        "plain": Flipped(0, label),
        "random": Flipped(0.5, label),
        "seldom random": Flipped(0.05, label),
    }
    return {
        name: Task(lambda _: 1.0, lambda w, x, y: w * x.mean(), rows) for name, rows in data.items()
    }


if __name__ == "__main__":
    # As the release names its modules.
    from quadriga.train.checkpoints.data_identity import identify
    from quadriga.train.plan import make_plan
    from quadriga.wire.spec import parse_spec

    identities = {}
    for name, task in tasks().items():
        plan, _ = make_plan(task, parse_spec(JOB), 1)
        identities[name] = identify(plan)
        # The hard case: neither of its two reads drew a flip, so x passed for steady.
        while name == "seldom random" and "x" not in identities[name]["sample"]:
            identities[name] = identify(plan)
    Path(__file__).with_name("data_identities.json").write_text(json.dumps(identities) + "\n")
