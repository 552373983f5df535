"""From files of text to rows of tokens, without JAX. See docs/researcher/data.md."""
