"""Runs a coordinator and workers on this machine, for `run` and the --home option."""
