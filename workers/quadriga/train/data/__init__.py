"""Turns a task's data into each step's microbatches on the host. Start at `loader.py`."""
