"""What the baselines share: the model sizes, the text, and how they tell their progress."""

import argparse
import json
import socket
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int


SIZES = {
    "tiny": Size(1, 2, 32, 256, 2),
    "0.8M": Size(4, 4, 128, 64, 12),
    "10M": Size(6, 6, 384, 256, 4),
    "124M": Size(12, 12, 768, 1024, 32),
}
RECIPE = SIZES["0.8M"]


def gpt_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", choices=SIZES, default="0.8M")
    parser.add_argument("--steps", type=int, default=2**31)
    parser.add_argument("--bfloat16", action="store_true")
    return parser


def read_tokens(path: Path) -> np.ndarray:
    characters = np.frombuffer(path.read_text(encoding="utf-8").encode("utf-32-le"), np.uint32)
    return np.unique(characters, return_inverse=True)[1].astype(np.int32)


def batch(tokens: np.ndarray, step: int, size: Size = RECIPE) -> np.ndarray:
    last_start = int(0.9 * len(tokens)) - size.context
    starts = np.random.default_rng(step).integers(last_start, size=size.batch)
    return tokens[starts[:, None] + np.arange(size.context + 1)]


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def tell(step: int, **values: float) -> None:
    """A line like those of a job's history."""
    print(json.dumps({"step": step, "time": time.time(), **values}), flush=True)
