"""`make chaos`: a seeded storm of real faults against real processes on this machine."""

import argparse
import shutil
import tempfile
from pathlib import Path

from tests.chaos.faults import FAULTS
from tests.chaos.storm import run_storm, schedule


def main():
    by_name = {fault.__name__: fault for fault in FAULTS}
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=4 * len(FAULTS))
    parser.add_argument("--only", choices=by_name, action="append", metavar="FAULT")
    options = parser.parse_args()
    kinds = [by_name[name] for name in options.only or by_name]
    folder = Path(tempfile.mkdtemp(prefix="quadriga-storm-"))
    print(f"Seed {options.seed}. If the storm fails, the logs stay in {folder}.", flush=True)
    summary = run_storm(folder, schedule(options.seed, options.faults, kinds))
    shutil.rmtree(folder)
    for title, counts in (("faults", summary.faults), ("attempts", summary.outcomes)):
        print(f"\n{counts.total()} {title}")
        for name, count in sorted(counts.items()):
            print(f"{count:5} {name}")
    print(
        f"\nAll {summary.jobs} jobs succeeded with the history and the bits of an undisturbed run, "
        f"{summary.resized_jobs} of them after changing size.\n"
        f"Each of {summary.sweeps} sweeps ran its trials once and named the right best.\n"
        "No device was booked twice, and no process is left."
    )


if __name__ == "__main__":
    main()
