"""DPO through the service, on a gang of two hosts."""

import json

import pytest

from quadriga.lm.dpo import build
from tests.support.preferences import text_pairs
from tests.support.service.cluster import Cluster
from tests.support.training.small_tasks import SGD, column, train
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

ARGS = {"tokenizer": "byte", "architecture": "gpt2", "layers": 1, "width": 8, "beta": 2.0}
KEYS = {"batch_size": 4, "microbatch_size": 2, "optimizer": SGD | {"schedule": "constant"}}


def test_a_sharded_gang_that_is_given_more_steps_matches_one_device(tmp_path, compile_cache):
    (folder := tmp_path / "job").mkdir()
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, text_pairs())))
    keys = {"task": "dpo", "args": ARGS | {"data": "pairs.jsonl"}, "steps": 2, **KEYS}
    keys |= {"resources": {"devices": 2}, "parallelism": {"strategy": "fsdp"}}
    with Cluster(tmp_path) as cluster:
        for host in "ab":
            cluster.start_worker(host, "--compile-cache", compile_cache, devices=1)
        wait_until(lambda: len(cluster.client.workers()) == 2, "both workers")
        job = cluster.client.submit(keys, folder)
        assert (status := job.wait(timeout=300)).state == "SUCCEEDED", status.error
        job.resume(steps=4)
        assert (status := job.wait(timeout=300)).state == "SUCCEEDED", status.error
        history, log = job.metrics(), "\n".join(line.text for line in job.logs())

    assert log.count("Computed reference for 8 examples of train_data") == 2
    assert log.count("Computed reference for 2 examples of eval_data") == 1
    alone = train(build(folder / "pairs.jsonl", **ARGS), steps=4, eval_every=2, **KEYS)
    for name in ("loss", "rewards/chosen", "eval/rewards/margins"):
        found = {line["step"]: line[name] for line in history if name in line}
        assert found == pytest.approx(column(alone, name), rel=1e-3, abs=1e-4), name
