"""Turns text files into rows of tokens, without JAX. See docs/researcher/data.md."""
