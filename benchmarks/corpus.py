"""Tokenizing against the bare library, its memory at two sizes, and the loader's rate.

The text is made here, from the prose of Python's own manual.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import psutil
import tokenizers

from benchmarks.marks import Result, report
from quadriga.corpus.shards.tokenize import tokenize
from quadriga.lm.data import open_data
from quadriga.train import Task
from quadriga.train.data.loader import DataLoader
from quadriga.train.data.microbatches import Microbatching
from quadriga.train.data.sources import open_source

GPT2 = "openai-community/gpt2"
BARE_BATCH = 1000
LOADER_TOKENS = 50_000_000
SECTIONS = ("rate", "memory", "loader")


def documents(megabytes: float) -> Iterator[str]:
    """Of 2,000 characters on average."""
    manual, chance = "".join(topics.values()), random.Random(0)
    remaining = megabytes * 1e6
    while remaining > 0:
        start = chance.randrange(len(manual) - 4000)
        text = manual[start : start + chance.randrange(100, 3900)]
        remaining -= len(text.encode())
        yield text


def write(path: Path, megabytes: float) -> str:
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)
    return str(path)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rate(scratch: Path, megabytes: float, repeats: int) -> Iterator[Result]:
    """Both load the tokenizer. The library gets its texts in memory, and its ids are not read."""
    definition = huggingface_hub.hf_hub_download(GPT2, "tokenizer.json")
    texts = list(documents(megabytes))

    def bare() -> None:
        library = tokenizers.Tokenizer.from_file(definition)
        for start in range(0, len(texts), BARE_BATCH):
            library.encode_batch_fast(texts[start : start + BARE_BATCH])

    def ours(path: str) -> Callable[[], object]:
        return lambda: tokenize([path], scratch / "rate", definition, overwrite=True)

    runs = {
        "bare": bare,
        "JSON Lines": ours(write(scratch / "rate.jsonl", megabytes)),
        "one text file": ours(write(scratch / "rate.txt", megabytes)),
    }
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(repeats)]
    speeds = {name: megabytes / statistics.median(r[name] for r in rounds) for name in runs}
    baseline = speeds.pop("bare")
    for name, speed in speeds.items():
        detail = f"{speed:.1f} against {baseline:.1f} MB/s"
        yield Result(f"Tokenizing {name} / bare library", speed / baseline, "≥", 0.9, detail)


def memory(scratch: Path, tokenizer: str, megabytes: float) -> Iterator[Result]:
    for suffix in (".jsonl", ".txt"):
        sizes = (megabytes / 10, megabytes)
        small, large = (peak_bytes(scratch / f"memory{suffix}", tokenizer, n) for n in sizes)
        what = f"Peak memory at {sizes[1]:g} MB / at {sizes[0]:g} MB, {suffix}"
        detail = f"{large / 1e6:.0f} against {small / 1e6:.0f} MB, {tokenizer}"
        yield Result(what, large / small, "≤", 1.2, detail)


def peak_bytes(path: Path, tokenizer: str, megabytes: float) -> int:
    """Resident in the whole command and its child, looked at 50 times a second."""
    options = ["--out", path.with_name("memory"), "--tokenizer", tokenizer, "--overwrite"]
    command = [sys.executable, "-m", "quadriga.cli", "tokenize", write(path, megabytes), *options]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.returncode)
    path.unlink()
    return peak


def loader(scratch: Path) -> Iterator[Result]:
    """Shuffled microbatches of packed documents, on one thread, from the page cache."""
    tokenize([write(scratch / "loader.jsonl", 200)], scratch / "loader", "byte")
    for rows, context in ((8, 1024), (32, 128)):
        data = open_data(scratch / "loader", context).train
        reader = DataLoader(
            open_source(Task(lambda rng: 0, lambda batch: 0, data), "train_data"),
            0,
            Microbatching(rows, 1, 1),
            True,
        )
        for path in (scratch / "loader").iterdir():
            path.read_bytes()  # The system may have dropped it from the cache since.
        steps = LOADER_TOKENS // (rows * context)
        start = time.perf_counter()
        for step in range(1, steps + 1):
            reader.microbatch(step, 0, lambda key: None)
        millions = steps * rows * context / (time.perf_counter() - start) / 1e6
        detail = f"microbatches of {rows} rows"
        yield Result(f"Loader, million tokens/s, context {context}", millions, "≥", 10, detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, nargs="+", default=SECTIONS)
    parser.add_argument("--rate-megabytes", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-tokenizer", default=GPT2, help="byte is far quicker.")
    parser.add_argument("--memory-megabytes", type=float, default=1000, help="And a tenth of it.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sections = {
            "rate": rate(Path(scratch), args.rate_megabytes, args.repeats),
            "memory": memory(Path(scratch), args.memory_tokenizer, args.memory_megabytes),
            "loader": loader(Path(scratch)),
        }
        for name in args.only:
            for result in sections[name]:
                report(result)


if __name__ == "__main__":
    main()
