"""A sweep's decisions, as pure functions: what to try, what to stop, and which is best."""
