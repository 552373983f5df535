"""Collects a trainer's events and log lines, and queues them for the coordinator."""
