"""`make bench-cluster`: recovery, goodput, sweeps, failover and scale, beside their baselines."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.cluster.bench import Bench
from benchmarks.cluster.load import load
from benchmarks.cluster.long_job import long_job
from benchmarks.cluster.recovery import goodput, recovery
from benchmarks.cluster.sweep import sweep
from benchmarks.cluster.takeover import takeover
from benchmarks.marks import report

SECTIONS = {f.__name__: f for f in (recovery, goodput, sweep, takeover, load, long_job)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, action="append")
    parser.add_argument("--data", type=Path, help="a text file; default: Python's own help topics")
    parser.add_argument("--ray-python", type=Path, default=Path(".venv-ray/bin/python"))
    parser.add_argument("--scale", type=float, default=1.0, help="below 1 for a quick trial")
    options = parser.parse_args()
    names = options.only or SECTIONS
    if options.data and not options.data.is_file():
        parser.error(f"{options.data} is missing. Name a text file, or leave --data out.")
    if {"recovery", "sweep"} & {*names} and not options.ray_python.is_file():
        parser.error(f"{options.ray_python} is missing. `make bench-cluster` installs Ray there.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        data = options.data or scratch / "topics.txt"
        if not options.data:
            data.write_text("".join(topics.values()), encoding="utf-8")
        bench = Bench(data.resolve(), scratch, options.ray_python, options.scale)
        for name in names:
            for result in SECTIONS[name](bench):
                report(result)


if __name__ == "__main__":
    main()
