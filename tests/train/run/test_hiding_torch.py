import importlib.util
import sys
from unittest import mock

import pytest

from quadriga.train.run.task_loader import hiding_torch, load_functions
from quadriga.wire.jobs.spec import parse_spec


@pytest.mark.parametrize(("task", "is_seen"), [("lm", False), ("task.py:build", True)])
def test_only_a_built_in_task_is_loaded_without_torch(task, is_seen, tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with hiding_torch(parse_spec({"task": task, "steps": 1, "batch_size": 1})):
        assert bool(importlib.util.find_spec("torch")) == is_seen
    assert importlib.util.find_spec("torch")


@pytest.mark.parametrize(("code", "is_seen"), [("", False), ("import torch", True)])
def test_a_reward_may_import_torch(code, is_seen, tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()
    (tmp_path / "rewards.py").write_text(f"{code}\ndef score(): ...")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in ("torch", "transformers"):
            sys.modules.pop(name, None)
        with hiding_torch(parse_spec({"task": "grpo", "steps": 1, "batch_size": 1})):
            load_functions(["rewards.py:score"], "reward")
            assert bool(importlib.util.find_spec("torch")) == is_seen
        assert importlib.util.find_spec("torch")
