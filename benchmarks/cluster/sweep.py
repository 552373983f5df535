"""A sweep of learning rates with early stopping, against Ray Tune's ASHA on the bare JAX loop."""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.baselines import common
from benchmarks.cluster.bench import CPU_DEVICES, RECIPE, Bench
from benchmarks.cluster.trial_inputs import write_inputs
from benchmarks.marks import Result
from quadriga.client import Client, JobStatus, Sweep
from quadriga.wire.jobs.job_file import load_job
from tests.support.service.cluster import Cluster

RATES = 16
FEWEST_RATES = 4
EVALUATIONS = 16
EVAL_EVERY = 20
EVAL_ROWS = 96
REDUCTION_FACTOR = 4
"""That of Quadriga's successive halving, whose first rung is at 1/16 of the steps."""


class Trial(NamedTuple):
    rate: float
    steps: int
    loss: float


class Search(NamedTuple):
    seconds: float
    trials: list[Trial]

    @property
    def best(self) -> Trial:
        """Of those that went furthest."""
        return min(self.trials, key=lambda trial: (-trial.steps, trial.loss))

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s for {sum(trial.steps for trial in self.trials)} steps"


def sweep(bench: Bench) -> Iterator[Result]:
    rates = np.geomspace(1e-4, 1e-1, max(bench.scaled(RATES), FEWEST_RATES))
    # In rising order, each early trial would be the best so far, and none of them would stop.
    shuffled = np.random.default_rng(0).permutation(rates).tolist()
    ours, cold_seconds, gaps = _quadriga(bench, [float(f"{rate:.3g}") for rate in shuffled])
    in_order = [trial.rate for trial in ours.trials]
    on_same_inputs = replace(bench, data=bench.scratch / "sweep-inputs.pickle")
    write_inputs(load_job(RECIPE, _overrides(bench)), on_same_inputs.data)
    theirs = _ray_tune(on_same_inputs, in_order, shares_step=False)
    sooner, detail = theirs.seconds / ours.seconds, f"{ours} against {theirs}"
    yield Result("a sweep ends sooner than under Ray Tune", sooner, "≥", 2, detail)
    detail = " against ".join(f"{s.best.loss:.4f} at {s.best.rate:g}" for s in (ours, theirs))
    excess = ours.best.loss - theirs.best.loss
    yield Result("its best loss, above Ray Tune's", excess, "≤", 0.02, detail)
    gap = statistics.median(gaps)
    detail = f"{gap:.2f} s ({min(gaps):.2f} to {max(gaps):.2f}) against {cold_seconds:.2f} s"
    what = "a trial's end to the next step, against a cold start"
    yield Result(what, gap / cold_seconds, "≤", 1 / 3, detail)
    tuned = _ray_tune(on_same_inputs, in_order, shares_step=True)
    sooner, detail = tuned.seconds / ours.seconds, f"{ours} against {tuned}"
    yield Result("sooner than Ray Tune with one step, shared by hand", sooner, "≥", None, detail)


def _quadriga(bench: Bench, rates: Sequence[float]) -> tuple[Search, float, list[float]]:
    """Also returns the seconds of a cold start, and those between the trials."""
    overrides = [
        *_overrides(bench),
        f"sweep.parameters.optimizer.learning_rate={json.dumps(rates)}",
    ]
    began = time.time()
    with Cluster(bench.scratch / "sweep") as cluster:
        cluster.start_worker("host", devices=CPU_DEVICES)
        submitted = cluster.client.submit(RECIPE, overrides=overrides)
        assert isinstance(submitted, Sweep)
        status = submitted.wait()
        seconds = time.time() - began
        jobs = sorted(status.trials, key=lambda job: job.attempts[0].start_time)
        if not status.best or any(len(job.attempts) != 1 for job in jobs):
            raise RuntimeError(f"The sweep did not run each trial once: {status}")
        trials = [
            Trial(job.parameters["optimizer.learning_rate"], job.step, job.metrics["eval/loss"])
            for job in jobs
        ]
        return Search(seconds, trials), *_starts(cluster.client, jobs)


def _overrides(bench: Bench) -> list[str]:
    """Also writes out the text's two parts."""
    text, every = bench.data.read_text(encoding="utf-8"), bench.scaled(EVAL_EVERY)
    train, held_out = bench.scratch / "sweep-train.txt", bench.scratch / "sweep-eval.txt"
    cut = int(0.9 * len(text))
    train.write_text(text[:cut], encoding="utf-8")
    held_out.write_text(text[cut:][: EVAL_ROWS * common.RECIPE.context + 1], encoding="utf-8")
    keys = {
        "args.data": str(train),
        "args.eval_data": str(held_out),
        "steps": EVALUATIONS * every,
        "eval_every": every,
        "optimizer.warmup_steps": every,
        "checkpoint.every": None,
    }
    return [f"{key}={json.dumps(value)}" for key, value in keys.items()]


def _starts(client: Client, jobs: Sequence[JobStatus]) -> tuple[float, list[float]]:
    """The quicker cold start, and each time from a trial's last step to its successor's first."""
    times = {job.id: [row["time"] for row in client.job(job.id).metrics()] for job in jobs}
    first, later = jobs[:CPU_DEVICES], jobs[CPU_DEVICES:]
    cold_seconds = min(times[job.id][0] - job.attempts[0].start_time for job in first)
    by_end = sorted(jobs, key=lambda job: job.attempts[0].end_time)
    pairs = zip(by_end, later, strict=False)
    return cold_seconds, [times[after.id][0] - times[before.id][-1] for before, after in pairs]


def _ray_tune(bench: Bench, rates: Sequence[float], *, shares_step: bool) -> Search:
    options = {
        "--rates": json.dumps(rates),
        "--steps": EVALUATIONS * bench.scaled(EVAL_EVERY),
        "--eval-every": bench.scaled(EVAL_EVERY),
        "--reduction-factor": REDUCTION_FACTOR,
        "--at-once": CPU_DEVICES,
        "--share-step": int(shares_step),
        "--folder": bench.scratch / f"tune{int(shares_step)}",
    }
    began = time.time()
    found = bench.run_ray("ray_tune", options)
    return Search(found["ended"] - began, [Trial(*trial) for trial in found["trials"]])
