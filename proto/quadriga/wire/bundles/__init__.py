"""The archive in which a job's folder travels."""
