"""Steps a second through the whole service, against hand-written loops and plain products."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.baselines import bare_mlp, products
from benchmarks.baselines.common import SIZES, read_tokens
from benchmarks.bench import RECIPES, Bench, size_overrides
from benchmarks.marks import Result
from benchmarks.turns import (
    OURS,
    ROUNDS,
    Rates,
    baseline,
    compare,
    scaled,
    take_turns,
    through_service,
)
from quadriga.lm.model.config import TransformerConfig

PRODUCTS = {f"{name}'s products": (products.__name__, name) for name in products.LIBRARIES}
PRODUCTS_TURNS = dict.fromkeys(PRODUCTS, 1.5)
SHARE_MARKS = {"10M": 0.85}


def mlp_job(bench: Bench) -> tuple[Path, list[str]]:
    """Writes the job file, and returns it with its settings."""
    job = bench.scratch / "mlp" / "job.yaml"
    job.parent.mkdir()
    keys = {"task": "benchmarks.tasks:mlp", "batch_size": bare_mlp.BATCH, "steps": 1}
    job.write_text(json.dumps(keys | {"optimizer": {"learning_rate": bare_mlp.LEARNING_RATE}}))
    return job, ["checkpoint.every=50000"]


def mlp(bench: Bench) -> Iterator[Result]:
    os.environ["PYTHONPATH"] = str(Path.cwd())
    baselines = {
        "bare JAX": (bare_mlp.__name__,),
        "step by step": (bare_mlp.__name__, "--step-by-step"),
    }
    rates = race(bench, *mlp_job(bench), baselines, turn_seconds=1.5)
    yield compare("MLP against bare JAX", rates, ["bare JAX"], 0.9)
    yield compare("MLP against a dispatch for each step", rates, ["step by step"], 1.5)
    weights = sum(rows * columns for rows, columns in itertools.pairwise(bare_mlp.WIDTHS))
    yield share_of_products("MLP", rates, 6 * weights * bare_mlp.BATCH)


def gpt(size: str, turn_seconds: float, rounds: int, bench: Bench) -> Iterator[Result]:
    baselines = {
        "bare JAX": bench.bare_jax("--size", size),
        "eager": bench.pytorch("--size", size),
        "compiled": bench.pytorch("--size", size, "--compile"),
    }
    settings = [bench.data_override, f"resources.devices={bench.devices}", *size_overrides(size)]
    rates = race(bench, RECIPES / "gpt2.yaml", settings, baselines, turn_seconds, rounds)
    yield compare(f"{size} GPT against bare JAX", rates, ["bare JAX"], 0.98)
    yield compare(f"{size} GPT against the better PyTorch", rates, ["eager", "compiled"], 1.3)
    shape = SIZES[size]._asdict()
    tokens = shape.pop("batch") * shape["context"]
    vocabulary_size = int(read_tokens(bench.data).max()) + 1
    config = TransformerConfig(vocabulary_size=vocabulary_size, architecture="gpt2", **shape)
    flops = needed_flops(config, tokens, learned=tokens, attended=tokens * config.context / 2)
    yield share_of_products(f"{size} GPT", rates, flops, SHARE_MARKS.get(size))


def needed_flops(
    config: TransformerConfig, tokens: float, learned: float, attended: float
) -> float:
    """Counts no product for padding, for a position without loss, or for a masked pair."""
    output_layer = 6 * config.width * config.vocabulary_size
    pair = 12 * config.layers * config.heads * config.head_size
    blocks = config.flops_per_token - output_layer - pair * config.context
    return blocks * tokens + output_layer * learned + pair * attended


def share_of_products(model: str, rates: Rates, flops: float, mark: float | None = None) -> Result:
    """`flops` is the work in each unit of Quadriga's rate."""
    what, in_gflop = f"{model} as a share of plain products", scaled(rates, OURS, flops / 1e9)
    return compare(what, in_gflop, list(PRODUCTS), mark, unit="GFLOP/s")


def race(
    bench: Bench,
    job_file: Path,
    settings: Sequence[str],
    baselines: Mapping[str, Sequence[object]],
    turn_seconds: float,
    rounds: int = ROUNDS,
) -> Rates:
    commands = {**baselines, **PRODUCTS}
    others = {name: baseline(bench.scratch / name, line) for name, line in commands.items()}
    starts = {OURS: through_service(bench, job_file, settings), **others}
    return take_turns(starts, turn_seconds, rounds, own_seconds=PRODUCTS_TURNS)
