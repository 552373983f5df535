"""Encodes documents as tokens, and packs the tokens into rows."""
