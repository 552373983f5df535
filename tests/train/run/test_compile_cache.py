import subprocess
import sys

PROGRAM = """
import pathlib, resource, sys
import jax
from quadriga.train.run import compile_cache, runtime

folder = pathlib.Path(sys.argv[1])
compile_cache.write_atomically(str(folder))
runtime.use_compile_cache(str(folder))

def sizes_after_compiling():
    jax.clear_caches()
    jax.jit(lambda x: x + 1)(1.0)
    return [file.stat().st_size for file in folder.iterdir()]

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
assert sizes_after_compiling() == []
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
assert min(sizes_after_compiling()) > 100

[entry] = folder.iterdir()
entry.write_bytes(entry.read_bytes()[:100])
assert min(sizes_after_compiling()) > 100
written = entry.stat().st_ino
sizes_after_compiling()
assert entry.stat().st_ino == written, "JAX did not load the entry."
"""


def test_a_failed_write_leaves_no_entry_and_a_truncated_entry_is_replaced(tmp_path):
    child = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
