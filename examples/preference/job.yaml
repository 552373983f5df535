# SmolLM2 learns to prefer a bare answer to a whole sentence, by DPO with LoRA. First run
# `python make_pairs.py` here.
name: preference
task: dpo
args:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  data: pairs.jsonl
  eval_data: held-out.jsonl
  lora: {rank: 8, alpha: 16}
  beta: 0.1
epochs: 3
batch_size: 4
optimizer:
  name: adamw
  learning_rate: 3e-4
  schedule: linear
  warmup_steps: 3
  clip_norm: 1.0
