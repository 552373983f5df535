"""An attempt from start to end, in an agent's trainer process or in `fit`."""

PRELOADED = ("quadriga.train.reporting.reporter", "quadriga.wire.jobs.spec_message", "quadriga.lm")
"""A fork server also imports these, so that no trainer has to. None reads the job's variables."""
