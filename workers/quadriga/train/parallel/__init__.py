"""The device mesh, and how programs and state are laid out on it."""
