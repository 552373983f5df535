# SmolLM2 learns to answer like a pirate, by LoRA. First run `python make_chats.py` here.
name: style
task: lm
args:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  data: chats.jsonl
  lora: {rank: 8, alpha: 16}
  context: 256
  eval_tokens: 512
steps: 24
batch_size: 2
optimizer:
  name: adamw
  learning_rate: 1e-3
  schedule: linear
  warmup_steps: 2
  clip_norm: 1.0
