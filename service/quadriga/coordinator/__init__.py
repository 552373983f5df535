"""The coordinator: queues jobs, places them on workers and keeps their history.

`state` and `scheduler` make decisions about the `model`, with no I/O and no clock of their own.
`leader` makes them durable in `store`, and `api`, `web` and `monitoring` show the result.
"""
