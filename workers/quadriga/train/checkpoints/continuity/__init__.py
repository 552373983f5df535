"""Whether a job may go on from a checkpoint: the same settings, data and code."""
