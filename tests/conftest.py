"""What holds for every test."""

import gc
import importlib
import os
import signal
from unittest import mock

import jax
import pytest

from tests.support.training.quick_compiles import (  # noqa: F401
    compile_quickly,
    optimized,
    quick_child_processes,
)

FAIL_ON_SKIP = "QUADRIGA_FAIL_ON_SKIP"

# A developer's own cluster and database must never be what a test talks to.
for name in ("COORDINATOR", "DATABASE", "CREDENTIALS", "TOKEN", "CA"):
    os.environ.pop(f"QUADRIGA_{name}", None)
# Nor an allocation in which they run the tests.
SLURM_PREFIXES = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SINFO_", "SCANCEL_")
for name in [name for name in os.environ if name.startswith(SLURM_PREFIXES)]:
    del os.environ[name]

# gRPC's fork handlers restart its threads in a forked loader, which then abort it now and then.
# gRPC reads this once, so the processes under test need not inherit it.
with mock.patch.dict(os.environ, GRPC_ENABLE_FORK_SUPPORT="0"):
    importlib.import_module("grpc").insecure_channel("127.0.0.1:0").close()

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Through JAX's settings and not the environment, which the processes under test would inherit.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
if jax.config.jax_platforms == "cpu":
    compile_quickly()

# Importing and tracing make millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    """CI installs every server, so there a skip would hide a test that never runs."""
    if report.skipped and os.environ.get(FAIL_ON_SKIP) and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason} ({FAIL_ON_SKIP} is set)"
    return report
