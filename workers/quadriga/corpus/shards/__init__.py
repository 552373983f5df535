"""Tokens on disk: the shards that `quadriga tokenize` writes, and nanoGPT's files."""
