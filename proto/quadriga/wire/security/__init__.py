"""Tokens, certificates, and telling this machine's users apart."""
