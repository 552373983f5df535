"""Starts child processes, and makes sure that none outlives the agent."""
