"""Formats what the commands print, and asks their questions."""
