"""Learning rates for the bare JAX loop, under Ray Tune's ASHA.

Actors are reused, so JAX is imported and the evaluation compiled once for each core, and all share
JAX's compilation cache. No trial saves a checkpoint, and Ray's loggers are off. It prints when the
search ended, and each trial's last result. benchmarks/cluster runs it in a network with loopback
alone.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from benchmarks.baselines.common import has_only_loopback


def trial(config: dict[str, Any], options: argparse.Namespace) -> None:
    from benchmarks.baselines.bare_trial import trials_of_this_process

    cache = options.folder / "compile-cache"
    trials = trials_of_this_process(cache, options.inputs, options.eval_every)
    for evaluation in trials.run(config["rate"], shares_step=options.share_step):
        tune.report(evaluation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path, help="the first weights and all rows")
    parser.add_argument("--rates", type=json.loads, required=True)
    for name in ("steps", "eval-every", "reduction-factor", "at-once"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--share-step", type=int, help="1: the rate is an input of one step")
    options = parser.parse_args()
    if not has_only_loopback():
        parser.error("This network has more than loopback. Run it through `make bench-cluster`.")
    options.folder.mkdir()
    os.environ |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path.cwd())}
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    ray.init(
        address="local",
        num_cpus=options.at_once,
        include_dashboard=False,
        _temp_dir=str(options.folder),
    )
    asha = ASHAScheduler(
        time_attr="step",
        max_t=options.steps,
        grace_period=options.eval_every,
        reduction_factor=options.reduction_factor,
    )
    results = tune.Tuner(
        tune.with_parameters(trial, options=options),
        param_space={"rate": tune.grid_search(options.rates)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=asha, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(options.folder / "results"), verbose=0),
    ).fit()
    ended = time.time()
    if results.errors:
        raise results.errors[0]
    trials = [[r.config["rate"], r.metrics["step"], r.metrics["loss"]] for r in results]
    ray.shutdown()
    print(json.dumps({"ended": ended, "trials": trials}))


if __name__ == "__main__":
    main()
