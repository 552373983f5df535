"""What every section of the benchmark is given."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quadriga.client import Client, Job
from tests.support.waiting import wait_until

RECIPE = Path("examples/shakespeare/gpt2.yaml")
CPU_DEVICES = 2
RAY_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    ray_python: Path
    scale: float
    """Shrinks durations and counts, to try the benchmark itself."""

    def scaled(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def train(self, client: Client) -> Job:
        """The gpt2 recipe without end, on the default checkpoint interval. Returns as it steps."""
        overrides = [
            f"args.data={json.dumps(str(self.data))}",
            f"resources.devices={CPU_DEVICES}",
            "steps=1000000",
            "optimizer.schedule_steps=2000",
            "checkpoint.every=null",
        ]
        job = client.submit(RECIPE, overrides=overrides)
        wait_for_a_step(job, attempt=1)
        return job

    def run_ray(self, baseline: str, options: Mapping[str, object]) -> Any:
        """Runs a baseline on the text, and returns the JSON of its last line."""
        # Ray listens on every interface and looks for clouds, so it gets a network of its own with
        # loopback alone. With process ids of its own too, none of its daemons outlives it.
        alone = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        alone = ["setpriv", "--pdeathsig", "KILL", *alone]
        loopback_up = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        script = [str(self.ray_python), "-m", f"benchmarks.baselines.{baseline}", str(self.data)]
        flags = [f"{flag}={value}" for flag, value in options.items()]
        finished = subprocess.run(
            [*alone, *loopback_up, *script, *flags],
            env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
            capture_output=True,
            text=True,
            timeout=RAY_TIMEOUT_SECONDS,
            check=False,
        )
        if finished.returncode:
            sys.exit(f"The baseline {baseline} failed:\n{finished.stderr}")
        return json.loads(finished.stdout.splitlines()[-1])


def wait_for_a_step(job: Job, attempt: int) -> float:
    """When that attempt completed its first step, by the history."""

    def first_step() -> int | None:
        status = job.status()
        if status.has_ended:
            raise RuntimeError(f"The job is {status.state}: {status.error}")
        newest = status.attempts[-1] if len(status.attempts) == attempt else None
        has_stepped = newest and newest.last_step > newest.restored_step
        return newest.restored_step + 1 if has_stepped else None

    # Rarely, since asking takes a core from what is being measured.
    step = wait_until(first_step, f"a step of attempt {attempt}", timeout=300, poll_seconds=0.5)
    return job.metrics(after_step=step - 1)[0]["time"]
