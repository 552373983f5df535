"""Jobs, attempts and workers as data, and what follows from one of them alone."""
