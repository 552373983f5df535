"""SmolLM2-135M on prompts and completions, against TRL: its speed, its start and its memory."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import records, speed
from benchmarks.bench import Bench, read_lines, start_python
from benchmarks.marks import Result
from benchmarks.resident import SAMPLE_SECONDS, resident_bytes
from benchmarks.turns import OURS, Start, baseline, compare, scaled, take_turns, through_service
from quadriga.corpus.tokenizers.choice import load_tokenizer
from quadriga.lm.data import open_data
from quadriga.lm.hf.files import open_tensors, weight_files
from quadriga.lm.hf.pretrained import pretrained_config
from quadriga.train.core.cpu_bfloat16 import cpu_has_bfloat16

TRL, BEST_TRL, NARROW = "TRL", "TRL at its best", "Quadriga in bfloat16"
TURN_SECONDS, ROUNDS = 18.0, 3
OWN_TURNS = {TRL: 45.0, **speed.PRODUCTS_TURNS}
STARTS, STEPS_OF_A_START = 2, 2
"""The second step is the first that begins with the optimizer's state in memory."""


class FineTune:
    def __init__(self, bench: Bench) -> None:
        self._bench, self.job_file = bench, bench.scratch / "job" / "job.yaml"
        self.job_file.parent.mkdir(parents=True)
        self.records = bench.scratch / "records.jsonl"
        held_out = bench.scratch / "held-out.jsonl"
        records.write_records(bench.data, self.records)
        held_out.write_text(self.records.read_text().splitlines(keepends=True)[0])
        data = {"data": str(self.records), "eval_data": str(held_out)}
        job = {
            "task": "lm",
            "args": {"pretrained": records.MODEL, "context": records.CONTEXT, **data},
            "steps": STEPS_OF_A_START,
            "batch_size": records.ROWS,
            "optimizer": {"name": "adamw", "learning_rate": records.LEARNING_RATE, "clip_norm": 1},
        }
        self.job_file.write_text(json.dumps(job))

    def ours(self, name: str, *settings: str) -> Start:
        """On one device, as `quadriga run` has it."""
        undisturbed = ["checkpoint.every=1000000", "eval_every=1000000"]
        own = replace(self._bench, devices=1, scratch=self._bench.scratch / name)
        return through_service(own, self.job_file, [*settings, *undisturbed])

    def trl_command(self, *options: object) -> tuple[object, ...]:
        return "benchmarks.baselines.trl_sft", self.records, *options

    def trl(self, *options: object) -> dict[str, Start]:
        """By default TRL runs as users find it. At its best it has the tuned allocator too."""
        logs, command = self._bench.scratch, self.trl_command(*options)
        return {
            TRL: baseline(logs / TRL, command, env=os.environ),
            BEST_TRL: baseline(logs / BEST_TRL, (*command, "--best")),
        }

    def work(self) -> tuple[float, float]:
        """The records of an average step, and the FLOPs of an average record."""
        rows = open_data(self.records, records.CONTEXT, records.MODEL, eval_data=self.records).train
        columns = rows.__getitems__(range(len(rows)))
        # A record's last slot has its last target, so padding comes after that.
        lengths = [
            np.bincount(segments[: np.flatnonzero(mask)[-1] + 1])
            for segments, mask in zip(columns["segments"], columns["mask"], strict=True)
        ]
        slots = np.concatenate(lengths)
        config = pretrained_config(records.MODEL, {"context": records.CONTEXT})
        flops = speed.needed_flops(config, slots.sum(), columns["mask"].sum(), slots @ slots / 2)
        return records.ROWS * records.RECORDS / len(rows), flops / records.RECORDS


def throughput(bench: Bench) -> Iterator[Result]:
    job = FineTune(bench)
    per_step, flops = job.work()
    others = {name: baseline(bench.scratch / name, line) for name, line in speed.PRODUCTS.items()}
    starts = {OURS: job.ours(OURS), **job.trl(), **others}
    rates = scaled(take_turns(starts, TURN_SECONDS, ROUNDS, OWN_TURNS), OURS, per_step)
    for name, mark in ((TRL, 2), (BEST_TRL, 1.3)):
        yield compare(f"SmolLM2 against {name}", rates, [name], mark, unit="records/s")
    yield speed.share_of_products("SmolLM2", rates, flops)


def in_bfloat16(bench: Bench) -> Iterator[Result]:
    if not cpu_has_bfloat16():
        print("The fine-tune in bfloat16 is left out, since this CPU has no instructions for it.")
        return
    job = FineTune(bench)
    per_step, _ = job.work()
    ours = {NARROW: job.ours(NARROW, "precision=bfloat16"), OURS: job.ours(OURS)}
    starts = ours | job.trl("--bfloat16")
    rates = take_turns(starts, TURN_SECONDS, ROUNDS, OWN_TURNS)
    rates = scaled(scaled(rates, NARROW, per_step), OURS, per_step)
    for name, mark in ((TRL, 2), (BEST_TRL, 1.3), (OURS, 1.5)):
        what = f"SmolLM2 in bfloat16 against {'float32' if name == OURS else name}"
        yield compare(what, rates, [name], mark, ours=NARROW, unit="records/s")


class Cost(NamedTuple):
    start_seconds: float
    """Until the first step has ended."""
    step_seconds: float
    """Of the second step."""
    peak_bytes: int

    @property
    def setup_seconds(self) -> float:
        return self.start_seconds - self.step_seconds


def start_and_memory(bench: Bench) -> Iterator[Result]:
    """From the command's start, with the model downloaded and nothing compiled or tokenized.

    Both run as users find them, so `quadriga run` chooses the number of devices.
    """
    _warm_up()
    costs = []
    for index in range(STARTS):
        scratch = bench.scratch / str(index)
        job, history = FineTune(replace(bench, scratch=scratch)), scratch / "history.jsonl"
        options = ("--home", scratch / "home", "--history", history)
        runs = {
            OURS: (("quadriga.cli", "run", job.job_file, *options), scratch / "log", history),
            TRL: (job.trl_command("--steps", STEPS_OF_A_START), *[scratch / "trl.jsonl"] * 2),
        }
        # They take turns to go first, since the machine's speed drifts.
        cost = {name: _cost(*runs[name]) for name in sorted(runs, reverse=index % 2 == 1)}
        costs.append((cost[OURS], cost[TRL]))
    for what, field, unit, size, mark in (
        ("start to the first step", "start_seconds", "s", 1, 1.25),
        ("start less a step's time", "setup_seconds", "s", 1, None),
        ("peak memory", "peak_bytes", "GB", 1e9, 1.0),
    ):
        pairs = [[getattr(cost, field) / size for cost in pair] for pair in costs]
        detail = f"{unit}: " + ", ".join(f"{a:.3g}/{b:.3g}" for a, b in pairs)
        ratio = statistics.median(a / b for a, b in pairs)
        yield Result(f"SmolLM2's {what} against TRL's", ratio, "≤", mark, detail)


def _warm_up() -> None:
    """Keeps downloads and the first reads of libraries out of whichever run comes first."""
    imports = "import quadriga.train.run.process; from trl import SFTTrainer"
    subprocess.run([sys.executable, "-c", imports], check=True)
    load_tokenizer(records.MODEL)
    for tensor in open_tensors(records.MODEL, weight_files(records.MODEL)).values():
        tensor[tuple(slice(0, size) for size in tensor.shape)]


def _cost(command: Sequence[object], log: Path, history: Path) -> Cost:
    """Memory is sampled until the command ends, so it covers the last save too."""
    began, peak = time.time(), 0
    with log.open("w") as output, start_python(*command, stdout=output, env=os.environ) as child:
        root = psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, resident_bytes(root))
            time.sleep(SAMPLE_SECONDS)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    first, second = (record["time"] for record in read_lines(history.read_text())[:2])
    return Cost(first - began, second - first, peak)
