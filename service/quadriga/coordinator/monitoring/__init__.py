"""The coordinator's Prometheus series, and its list of workers to scrape."""
