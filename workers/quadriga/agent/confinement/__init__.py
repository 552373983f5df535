"""Keeps each trainer of a secured worker from what belongs to the worker and to other users."""
