"""The bare JAX loop under Ray Train's JaxTrainer, with its worker killed now and then.

It prints the seconds from each kill to the next step. Ray has its default settings, and the
worker a warm compile cache. benchmarks/cluster runs it in a network with loopback alone.
"""

import argparse
import itertools
import json
import os
import pickle
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray import train
from ray.train.v2.jax import JaxTrainer

from benchmarks.baselines.common import has_only_loopback

SAVE_EVERY_STEPS = 100


def train_loop(config: dict[str, Any]) -> None:
    import jax

    from benchmarks.baselines import bare_jax, common

    folder = config["folder"]
    jax.config.update("jax_num_cpu_devices", config["cpu_devices"])
    jax.config.update("jax_compilation_cache_dir", str(folder / "compile-cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    tokens = common.read_tokens(config["data"])
    step, state = bare_jax.prepare(bare_jax.init(int(tokens.max()) + 1, common.RECIPE))
    done = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as path:
            done, saved = pickle.loads(Path(path, "state").read_bytes())
        state = jax.device_put(saved, jax.tree.map(lambda leaf: leaf.sharding, state))
    for number in itertools.count(done + 1):
        state, loss = step(state, common.batch(tokens, number))
        loss.block_until_ready()
        if number == done + 1:
            with (folder / "first-steps").open("a") as first_steps:
                print(json.dumps({"pid": os.getpid(), "time": time.time()}), file=first_steps)
        if (folder / "enough").exists():
            return
        if number % SAVE_EVERY_STEPS == 0:
            with tempfile.TemporaryDirectory() as path:
                Path(path, "state").write_bytes(pickle.dumps((number, jax.device_get(state))))
                train.report({"loss": float(loss)}, train.Checkpoint.from_directory(path))


def kill_now_and_then(options: argparse.Namespace, recoveries: list[float]) -> None:
    def first_step(attempt: int) -> dict[str, Any]:
        while len(lines := (options.folder / "first-steps").read_text().splitlines()) <= attempt:
            time.sleep(0.2)
        return json.loads(lines[attempt])

    for attempt in range(options.kills):
        pid = first_step(attempt)["pid"]
        time.sleep(options.seconds_between)
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        recoveries.append(first_step(attempt + 1)["time"] - killed)
    (options.folder / "enough").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--seconds-between", type=float, required=True)
    parser.add_argument("--cpu-devices", type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    options = parser.parse_args()
    if not has_only_loopback():
        parser.error("This network has more than loopback. Run it through `make bench-cluster`.")
    options.folder.mkdir()
    (options.folder / "first-steps").touch()
    os.environ |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path.cwd())}
    ray.init(address="local", include_dashboard=False, _temp_dir=str(options.folder))
    recoveries: list[float] = []
    threading.Thread(target=kill_now_and_then, args=(options, recoveries), daemon=True).start()
    JaxTrainer(
        train_loop,
        train_loop_config=vars(options),
        scaling_config=train.ScalingConfig(num_workers=1),
        run_config=train.RunConfig(
            storage_path=str(options.folder / "results"),
            failure_config=train.FailureConfig(max_failures=options.kills),
        ),
    ).fit()
    ray.shutdown()
    print(json.dumps(recoveries))


if __name__ == "__main__":
    main()
