"""One epoch of LoRA, DPO or GRPO by TRL's trainers, with their defaults but for float32."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

from benchmarks import chats
from benchmarks.baselines.common import tell
from benchmarks.baselines.trl_sft import shared_settings
from benchmarks.rewards import short_words


class Progress(transformers.TrainerCallback):
    tokens = 0
    """Of the completions since the last step, with their stop tokens."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        tell(state.global_step, tokens=self.tokens)
        self.tokens = 0

    def reward(self, completion_ids: list[list[int]], **fields: Any) -> list[float]:
        self.tokens += sum(map(len, completion_ids))
        return short_words(**fields)


def trainer_for(method: str, model: str, records: Any, progress: Progress, **keys: Any) -> Any:
    if method == "lora":
        lora = peft.LoraConfig(
            r=chats.RANK, lora_alpha=chats.ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        settings = trl.SFTConfig(max_length=chats.LORA_CONTEXT, assistant_only_loss=True, **keys)
        return trl.SFTTrainer(model, settings, train_dataset=records, peft_config=lora)
    if method == "dpo":
        return trl.DPOTrainer(model, args=trl.DPOConfig(**keys), train_dataset=records)
    keys["per_device_train_batch_size"] *= chats.GENERATIONS
    keys |= {"num_generations": chats.GENERATIONS, "max_completion_length": chats.NEW_TOKENS}
    return trl.GRPOTrainer(model, progress.reward, trl.GRPOConfig(**keys), train_dataset=records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=chats.WORKLOADS)
    parser.add_argument("model")
    parser.add_argument("records", type=Path)
    options = parser.parse_args()
    workload, progress = chats.WORKLOADS[options.method], Progress()
    records = datasets.Dataset.from_list(list(map(json.loads, options.records.open())))
    with tempfile.TemporaryDirectory() as folder:
        keys = shared_settings(folder) | {
            "per_device_train_batch_size": workload.records_per_step,
            "learning_rate": workload.learning_rate,
            "num_train_epochs": 1,
        }
        trainer = trainer_for(options.method, options.model, records, progress, **keys)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(progress)
        trainer.train()


if __name__ == "__main__":
    main()
