"""All that is decided before the first step, from shapes and traces alone."""
