"""The environment in which a real agent finds the GPUs of nvidia_driver.c."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# All that the agent's probe asks of JAX.
JAX = """
import os
from types import SimpleNamespace
def local_devices():
    count = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return [SimpleNamespace(id=n, platform="gpu", device_kind="Stand-in") for n in range(count)]
"""


def stand_in_gpus(folder, *compiler_flags):
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("the stand-in for NVIDIA's driver needs Linux and gcc")
    (folder / "jax_plugins").mkdir(parents=True)
    (folder / "jax.py").write_text(JAX)
    source, library = Path(__file__).with_suffix(".c"), folder / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", *compiler_flags, source, "-o", library], check=True)
    shutil.copy(library, folder / "libnvidia-ml.so.1")
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
