"""One assignment's life on this worker, from its bundle to its trainer's exit."""
