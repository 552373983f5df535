"""Spans a Slurm allocation with one run. See docs/researcher/slurm.md."""
