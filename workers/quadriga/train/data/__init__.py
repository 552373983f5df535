"""From a task's data to each step's microbatches on the host."""
