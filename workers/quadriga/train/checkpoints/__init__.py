"""Orbax checkpoints with checksums, fencing and retention. See docs/researcher/checkpoints.md."""
