"""Decides who is calling and what they may do. See docs/operator/security.md."""
