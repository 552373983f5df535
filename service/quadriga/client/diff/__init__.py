"""Compares two jobs: their settings, code, versions and histories."""
