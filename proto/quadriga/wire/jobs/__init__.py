"""A job's settings: their rules, their file and their protobuf message."""
