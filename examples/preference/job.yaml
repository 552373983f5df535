# SmolLM2 learns to end its answers with an exclamation mark, by DPO with LoRA. First run
# `python make_pairs.py` here.
name: preference
task: dpo
args:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  data: pairs.jsonl
  eval_data: held-out.jsonl
  lora: {rank: 8, alpha: 16}
  beta: 0.3
epochs: 2
batch_size: 4
optimizer:
  name: adamw
  learning_rate: 8e-5
  schedule: linear
  warmup_steps: 3
  clip_norm: 1.0
