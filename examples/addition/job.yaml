# Rewards right sums. Start it from teach.yaml's job, with --set init_from=ID.
name: addition
task: grpo
args:
  data: prompts.jsonl
  eval_data: held_out.jsonl
  reward: rewards.py:is_correct
  max_new_tokens: 4
  stop: "\n"
  architecture: llama
  layers: 2
  heads: 4
  width: 64
  context: 40
steps: 400
batch_size: 16
eval_every: 100
optimizer: {name: muon, learning_rate: 1e-3, schedule: linear, clip_norm: 1.0}
