name: sequential
task: task.py:build
steps: 640
batch_size: 64
optimizer: {name: adamw, schedule: cosine}
eval_every: 40   # a trial can stop early only at an evaluation
sweep:
  metric: eval/loss
  trials: 12
  parameters:
    optimizer.learning_rate: {min: 1e-4, max: 0.3, log: true}
    optimizer.weight_decay: [0.001, 0.1]
