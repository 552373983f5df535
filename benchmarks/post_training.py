"""LoRA, DPO and GRPO on SmolLM2-135M: one epoch of `quadriga run` beside one of TRL."""

import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import chats, records, rewards
from benchmarks.bench import Bench
from benchmarks.marks import Result
from benchmarks.whole_runs import QuadrigaRun, Run, run_in_turns
from quadriga.lm.data import open_data
from quadriga.lm.hf.files import weight_files
from quadriga.lm.hf.pretrained import pretrained_config
from quadriga.lm.model.lora import is_adapter
from quadriga.lm.model.transformer import leaf_shapes

TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"hidden_size": 16, "head_dim": 8, "intermediate_size": 32}
_REFERENCE_PASS = re.compile(r"reference for [\d,]+ examples of train_data in ([\d.]+) s")


class Contest:
    def __init__(self, bench: Bench, method: str) -> None:
        self._scratch, self._method, self.workload = bench.scratch, method, chats.WORKLOADS[method]
        self.folder = bench.scratch / "job"
        self.folder.mkdir()
        self.records, self.held_out = self.folder / "records.jsonl", self.folder / "held-out.jsonl"
        self.workload.write(bench.data, self.records, self.held_out)
        self.model = _tiny_model(bench.scratch / "model") if bench.rehearses else records.MODEL
        weight_files(self.model)  # Any download comes before the runs.

    def run(self, task: str, args: dict[str, Any], **keys: Any) -> tuple[QuadrigaRun, Run]:
        workload, job_file = self.workload, self.folder / "job.yaml"
        job: dict[str, Any] = {
            "task": task,
            "args": {"pretrained": self.model, "data": self.records.name, **args},
            "steps": workload.steps,
            "batch_size": workload.records_per_step,
            "optimizer": {"name": "adamw", "learning_rate": workload.learning_rate, "clip_norm": 1},
            "hang_timeout_seconds": 3600,  # It is stopped between its turns.
            **keys,
        }
        job_file.write_text(json.dumps(job))
        ours = QuadrigaRun(self._scratch / "ours", job_file, job["steps"])
        command = ("benchmarks.baselines.trl_post_training", self._method, self.model, self.records)
        theirs = Run(self._scratch / "trl", command, workload.steps)
        run_in_turns(theirs, ours)
        return ours, theirs


def lora(bench: Bench) -> Iterator[Result]:
    contest, adapters = Contest(bench, "lora"), {"rank": chats.RANK, "alpha": chats.ALPHA}
    data = open_data(contest.records, chats.LORA_CONTEXT, contest.model, eval_data=contest.held_out)
    steps = math.ceil(len(data.train) / chats.LORA_ROWS)
    args = {"lora": adapters, "context": chats.LORA_CONTEXT, "eval_data": contest.held_out.name}
    # Neither saves within the epoch. A further step, which is not timed, gives a second save.
    keys = {"steps": steps + 1, "batch_size": chats.LORA_ROWS, "checkpoint": {"every": steps}}
    ours, theirs = contest.run("lm", args, **keys)
    packed = contest.workload.records * chats.LORA_ROWS / len(data.train)
    their_rate = contest.workload.records_per_step / theirs.step_seconds().mean()
    yield _speed("LoRA", "records/s", 2, packed / ours.step_seconds()[:-1].mean(), their_rate)
    yield _memory("LoRA", ours, theirs)

    _, second = sorted(ours.home.glob("checkpoints/*/step-*"))
    written = sum(path.stat().st_size for path in second.rglob("*") if path.is_file())
    shapes = leaf_shapes(pretrained_config(contest.model, {"lora": adapters}))
    own = 4 * sum(math.prod(shape) for name, shape in shapes.items() if is_adapter(name))
    detail = f"{written / 1e6:.1f} MB against {own / 1e6:.1f} MB in float32"
    yield Result("LoRA's second save against the adapter", written / own, "≤", 4, detail)


def dpo(bench: Bench) -> Iterator[Result]:
    contest = Contest(bench, "dpo")
    ours, theirs = contest.run("dpo", {"eval_pairs": 0})
    reference = float(_REFERENCE_PASS.findall(ours.output.read_text() + ours.log.read_text())[-1])
    pairs = contest.workload.records_per_step
    seconds = ours.step_seconds().mean() + reference / ours.steps
    result = _speed("DPO", "pairs/s", 1.5, pairs / seconds, pairs / theirs.step_seconds().mean())
    share = reference / ours.steps / seconds
    yield result._replace(detail=f"{result.detail}; {share:.0%} of our time is the reference pass")
    yield _memory("DPO", ours, theirs)


def grpo(bench: Bench) -> Iterator[Result]:
    contest = Contest(bench, "grpo")
    shutil.copy(rewards.__file__, contest.folder)
    args = {"generations": chats.GENERATIONS, "max_new_tokens": chats.NEW_TOKENS, "eval_prompts": 0}
    ours, theirs = contest.run("grpo", args | {"reward": "rewards.py:short_words"})
    completions = chats.GENERATIONS * contest.workload.records_per_step
    tokens = {
        ours: [line["completions/mean_length"] * completions for line in ours.history()],
        theirs: [line["tokens"] for line in theirs.history()],
    }
    rates = (sum(counts[1:]) / run.step_seconds().sum() for run, counts in tokens.items())
    result = _speed("GRPO", "completion tokens/s", 2, *rates)
    lengths = " and ".join(f"{np.mean(counts[1:]) / completions:.0f}" for counts in tokens.values())
    yield result._replace(detail=f"{result.detail}; mean lengths {lengths}")
    yield _memory("GRPO", ours, theirs)


def _speed(method: str, unit: str, mark: float, ours: float, theirs: float) -> Result:
    detail = f"{unit}: Quadriga {ours:.3g}, TRL {theirs:.3g}"
    return Result(f"{method} on SmolLM2 against TRL", ours / theirs, "≥", mark, detail)


def _memory(method: str, ours: Run, theirs: Run) -> Result:
    ratio = ours.peak_bytes / theirs.peak_bytes
    detail = f"GB: Quadriga {ours.peak_bytes / 1e9:.2f}, TRL {theirs.peak_bytes / 1e9:.2f}"
    return Result(f"{method}'s peak memory against TRL's", ratio, "≤", 1, detail)


def _tiny_model(folder: Path) -> str:
    """A random one with SmolLM2's tokenizer."""
    import transformers  # Only a rehearsal needs PyTorch in this process.

    config = transformers.AutoConfig.from_pretrained(records.MODEL, **TINY)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(records.MODEL).save_pretrained(folder)
    return str(folder)
