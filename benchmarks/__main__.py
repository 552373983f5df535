"""`make bench`: speed, memory and quality on one host, each beside its baseline."""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import earlier, finetune, post_training, shakespeare, speed
from benchmarks.bench import Bench, python
from benchmarks.marks import Result, report

RELEASE = "33bcbf7"
"""The commit of version 0.1.0."""


def _printed_by(module: str) -> Callable[[Bench], Iterable[Result]]:
    """For a section that needs JAX set up its own way."""
    return lambda _: (Result(*row) for row in python(module))


SECTIONS: dict[str, Callable[[Bench], Iterable[Result]]] = {
    "mlp": speed.mlp,
    # Turns differ by a tenth, and this mark allows 2%.
    "gpt-0.8M": functools.partial(speed.gpt, "0.8M", 1.5, 40),
    "gpt-10M": functools.partial(speed.gpt, "10M", 3.0, 12),
    "finetune": finetune.throughput,
    "finetune-bfloat16": finetune.in_bfloat16,
    "finetune-start": finetune.start_and_memory,
    "lora": post_training.lora,
    "dpo": post_training.dpo,
    "grpo": post_training.grpo,
    "time-to-loss": shakespeare.time_to_loss,
    "memory": _printed_by("benchmarks.memory"),
    "checkpoint": _printed_by("benchmarks.checkpoint_pause"),
    "streams": _printed_by("benchmarks.streams"),
    "costs": shakespeare.costs,
    "start": shakespeare.start,
    "quality": shakespeare.quality,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="tinyshakespeare's input.txt")
    parser.add_argument("--only", choices=[*SECTIONS, "earlier"], action="append")
    parser.add_argument("--against", default=RELEASE, help="the commit for the section `earlier`")
    parser.add_argument("--cpu-devices", type=int, default=2)
    parser.add_argument("--rehearse", action="store_true", help="lora, dpo, grpo on a tiny model")
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"{options.data} is missing. Name the text, as in: make bench DATA=input.txt")
    sections = SECTIONS | {"earlier": functools.partial(earlier.against, options.against)}
    for name in options.only or sections:
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(
                options.data.resolve(), options.cpu_devices, Path(scratch), options.rehearse
            )
            for result in sections[name](bench):
                report(result)


if __name__ == "__main__":
    main()
