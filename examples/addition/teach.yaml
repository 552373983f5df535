# Half teaches a tiny model to add. Run make_data.py first.
name: addition-lessons
task: lm
args:
  data: lessons.jsonl
  architecture: llama
  layers: 2
  heads: 4
  width: 64
  context: 40
steps: 800
batch_size: 16
optimizer: {name: muon, learning_rate: 1e-2, schedule: linear, warmup_steps: 20, clip_norm: 1.0}
