"""How processes reach each other: gRPC channels, HTTP, and the trainer's socket."""
