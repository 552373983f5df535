"""Runs attempts on this worker: fetches a job's bundle, starts its trainer and supervises it."""
