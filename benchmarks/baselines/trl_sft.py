"""TRL's SFTTrainer on prompts and completions."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from benchmarks.baselines.common import tell
from benchmarks.records import CONTEXT, LEARNING_RATE, MODEL, ROWS, UNPACKED_RECORDS


class Progress(transformers.TrainerCallback):
    def __init__(self, records_per_step: float) -> None:
        self._records_per_step = records_per_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tell(state.global_step, done=state.global_step * self._records_per_step)


def shared_settings(folder: str, bfloat16: bool = False) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": bfloat16,
        "model_init_kwargs": {"dtype": "float32"},
        "report_to": "none",
        "disable_tqdm": True,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--best", action="store_true", help="pack, and keep the activations")
    options = parser.parse_args()
    records = datasets.Dataset.from_list(list(map(json.loads, options.records.open())))
    batch = ROWS if options.best else UNPACKED_RECORDS
    best: dict[str, Any] = {"packing": True, "activation_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            **shared_settings(folder, options.bfloat16),
            max_length=CONTEXT,
            per_device_train_batch_size=batch,
            learning_rate=LEARNING_RATE,
            max_steps=options.steps,
            **(best if options.best else {}),
        )
        trainer = trl.SFTTrainer(MODEL, settings, train_dataset=records)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Progress(batch * len(records) / len(trainer.train_dataset)))
        trainer.train()


if __name__ == "__main__":
    main()
