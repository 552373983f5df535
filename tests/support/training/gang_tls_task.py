"""A job's task.py that says what its trainer holds, and how its gang's service greets callers."""

import json
import os
import socket
import ssl

import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state

from quadriga.train import Task


def build():
    ours = {
        name: value for name, value in os.environ.items() if "QUADRIGA" in name or "JAX" in name
    }
    print("told", json.dumps({"env": ours, "greeting": greet_without_certificate()}), flush=True)
    x = np.linspace(-1, 1, 64, dtype=np.float32)
    return Task(
        init=lambda rng: {"w": jnp.zeros(())},
        loss=lambda model, x, y: ((x * model["w"] - y) ** 2).mean(),
        train_data={"x": x, "y": 3 * x},
    )


def greet_without_certificate():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, port = global_state.coordinator_address.rsplit(":", 1)
    try:
        stream = context.wrap_socket(socket.create_connection((host, port), 30))
    except ssl.SSLError:
        return "plain"
    with stream:
        try:
            return "served" if stream.recv(1) else "turned away"
        except (ssl.SSLError, ConnectionError):
            return "turned away"
