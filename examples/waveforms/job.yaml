name: waveforms
task: task.py:build
args: {noise: 0.2}
steps: 300
batch_size: 64
microbatch_size: 32   # BatchNorm sees this many signals, on any number of devices
optimizer: {name: adamw, learning_rate: 0.02, schedule: cosine}
eval_every: 100
