"""What the coordinator is told about a trainer: its events and its log."""
