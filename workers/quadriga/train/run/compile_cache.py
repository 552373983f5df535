"""Makes the entries of JAX's persistent compilation cache appear whole or not at all.

JAX writes an entry in place and never replaces one. So a full disk or a kill would leave a
truncated entry, and that program would be compiled anew, with a warning, at every later start.
"""

import contextlib
import uuid
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface
from jax._src.lru_cache import LRUCache


class AtomicCache(LRUCache):
    def put(self, key: str, value: bytes) -> None:
        """JAX calls this only when it could not load the entry, so one that exists is replaced."""
        folder = Path(self.path)
        partial = folder / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(value)
            partial.replace(folder / f"{key}-cache")
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(folder: str) -> None:
    """Uses `AtomicCache` for `folder`, and no other. Call it before the first compilation."""
    # JAX has no public hook for this. If it drops the name, this line raises.
    jax_own = compilation_cache.get_file_cache

    def get_file_cache(path: str) -> tuple[CacheInterface, str] | None:
        return (AtomicCache(path, max_size=-1), path) if path == folder else jax_own(path)

    compilation_cache.get_file_cache = get_file_cache


def open_store(folder: str) -> AtomicCache | None:
    """Returns None if the folder cannot be used, or the user has turned JAX's cache off."""
    if folder and jax.config.values["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):
            return AtomicCache(folder, max_size=-1)
    return None
