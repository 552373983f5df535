"""Wrote lm.tar.gz: token shards and `task: lm` checkpoints, with the files that they came from.

Run it as `python -m tests.released.make_lm`, with the source of 0.1.0 first on PYTHONPATH.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from quadriga.lm import build
from quadriga.train import fit
from tests.support.corpora import write_json_lines, write_texts
from tests.support.model_folders import save_llama
from tests.support.tokenizer_folders import spacing_tokenizer, with_companions

FOLDER = Path("/tmp/quadriga-0.1.0/lm")
TINY = {"layers": 1, "heads": 1, "width": 4, "mlp_width": 4, "context": 8}
JOBS = {
    "on-shards": {"data": "shards", **TINY},
    "with-eval-data": {"data": "shards", "eval_data": "text.txt", **TINY},
    "on-text": {"data": "text.txt", "pretrained": "model"},
    "on-answers": {"data": "answers.jsonl", "pretrained": "model"},
    "with-added-token": {"data": "text.txt", "tokenizer": "tokenizer", **TINY},
}
KEYS = {"batch_size": 2, "resources": {"devices": 1}, "diagnostics_every": 0}
KEYS |= {"optimizer": {"name": "sgd", "learning_rate": 0.1, "schedule": "constant"}}
TEXTS = ["id= 77 yes " * (n % 3 + 1) for n in range(20)]


def main():
    archive = Path(__file__).resolve().with_name("lm.tar.gz")
    FOLDER.mkdir(parents=True)
    os.chdir(FOLDER)
    Path("text.txt").write_text("".join(TEXTS))
    write_texts(Path("texts.jsonl"), TEXTS)
    write_json_lines(Path("answers.jsonl"), [{"prompt": "id=", "completion": "77"}] * 40)
    save_llama(Path("model"))
    with_companions(spacing_tokenizer(), Path("tokenizer"), tokenizer_config={"pad_token": "<pad>"})
    tokenize = [sys.executable, "-c", "from quadriga.cli.main import main; main()", "tokenize"]
    subprocess.run([*tokenize, "texts.jsonl", "--out=shards"], check=True)
    subprocess.run([*tokenize, "answers.jsonl", "--out=answers", "--tokenizer=model"], check=True)
    losses = {}
    for name, args in JOBS.items():
        result = fit(build(**args), steps=2, checkpoints=name, quiet=True, **KEYS)
        unbroken = fit(build(**args), steps=3, quiet=True, **KEYS)
        losses[name] = {"eval": result.metrics["eval/loss"], "next": unbroken.metrics["loss"]}
    Path("losses.json").write_text(json.dumps(losses))
    with tarfile.open(archive, "w:gz") as file:
        file.add(".")


if __name__ == "__main__":
    main()
