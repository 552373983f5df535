"""The worker's Prometheus endpoint."""
