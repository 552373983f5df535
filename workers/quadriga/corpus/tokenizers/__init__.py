"""The tokenizers, and how one is chosen by name."""
