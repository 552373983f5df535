"""What diagnostics and `deterministic` cost on the gpt2 recipe.

A few percent drown in a machine's drift between separate runs, so all variants live in one
process and take turns, a few steps at a time.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from quadriga.train.core.gang import Gang
from quadriga.train.planning.plan import make_plan
from quadriga.train.run.runtime import use_cpu_devices
from quadriga.train.run.task_loader import load_task
from quadriga.train.step.trainer import Trainer
from quadriga.wire.jobs.job_file import load_job

RECIPE = Path("examples/shakespeare/gpt2.yaml")
STEPS_PER_DISPATCH = 8
DISPATCHES_PER_TURN = 5  # So each turn has the occasional diagnostics equally often.
VARIANTS = {
    "every metric": [],
    "no diagnostics": ["diagnostics_every=0"],
    "4 microbatches": ["microbatch_size=3"],
    "4 microbatches, deterministic": ["microbatch_size=3", "deterministic=true"],
}

Step = Callable[[], Any]


def quadriga_step(data: Path, overrides: list[str]) -> Step:
    spec = load_job(RECIPE, [f"args.data={json.dumps(str(data))}", *overrides])
    plan, initial = make_plan(load_task(spec), spec, jax.device_count())
    trainer = Trainer(plan, initial, jax.devices(), STEPS_PER_DISPATCH)
    trainer.start(Gang(jax.devices()))
    firsts = itertools.count(1, STEPS_PER_DISPATCH)
    batches = trainer.batches_for(range(first, first + STEPS_PER_DISPATCH) for first in firsts)
    return lambda: trainer.step(next(batches).result(), STEPS_PER_DISPATCH)


def seconds_per_step(step: Step) -> float:
    began = time.perf_counter()
    jax.block_until_ready([step() for _ in range(DISPATCHES_PER_TURN)])
    return (time.perf_counter() - began) / (DISPATCHES_PER_TURN * STEPS_PER_DISPATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cpu-devices", type=int, required=True)
    parser.add_argument("--turns", type=int, default=25)
    options = parser.parse_args()
    use_cpu_devices(options.cpu_devices)
    steps = {name: quadriga_step(options.data, overrides) for name, overrides in VARIANTS.items()}
    turns = [{n: seconds_per_step(s) for n, s in steps.items()} for _ in range(options.turns + 1)]
    del turns[0]  # It compiles.

    def speed(name: str, baseline: str) -> float:
        return statistics.median(turn[baseline] / turn[name] for turn in turns)

    result = {
        "seconds": {name: statistics.median(turn[name] for turn in turns) for name in steps},
        "diagnostics": speed("every metric", "no diagnostics"),
        "deterministic": speed("4 microbatches, deterministic", "4 microbatches"),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
