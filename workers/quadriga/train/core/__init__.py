"""What every part of the trainer builds on: the Task, metrics, keys, arrays and storage."""
