"""Chooses XLA's options, for speed and for the same bits on any number of devices."""

import functools
import os
from typing import Any

import jax

Options = dict[str, str | bool | int]

# Only programs for several devices get this pass. It merges equal broadcasts, after which the
# simplifier no longer turns a division by one of them into a multiplication.
_ONLY_ON_SEVERAL_DEVICES = "spmd-cleanup"

# These options let collectives run beside computation. XLA renames options between versions.
OVERLAP_OPTIONS: dict[str, Options] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_enable_pipelined_all_gather": True,
        "xla_gpu_enable_pipelined_reduce_scatter": True,
        "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
        "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    },
    "tpu": {
        "xla_tpu_enable_async_collective_fusion": True,
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": True,
        "xla_tpu_enable_async_collective_fusion_multiple_steps": True,
        "xla_tpu_overlap_compute_collective_tc": True,
        "xla_tpu_enable_data_parallel_all_reduce_opt": True,
        "xla_tpu_data_parallel_opt_different_sized_ops": True,
    },
}


def compiler_options(
    platform: str, deterministic: bool, *, has_remat: bool = False, is_fsdp: bool = False
) -> Options:
    options: Options = {}
    skipped_passes = [_ONLY_ON_SEVERAL_DEVICES] if deterministic else []
    if platform == "cpu":
        # Without it, parameters and optimizer state are copied before their update in place.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
    if platform == "cpu" and is_fsdp:
        # The default runs every gather as early as it can, so that all weights are whole at once.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if platform == "cpu" and (has_remat or is_fsdp) and jax.__version_info__ < (0, 12):
        skipped_passes.append("cse_barrier_expander")  # It lets XLA undo each recomputation.
    if skipped_passes:
        options["xla_disable_hlo_passes"] = ",".join(skipped_passes)
    if deterministic and platform == "gpu":
        options |= {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
    return options


def overlap_options(platform: str) -> Options:
    """Returns the overlap options that the installed XLA knows and the user has not set."""
    given = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    wanted = OVERLAP_OPTIONS.get(platform, {}).items()
    return {name: value for name, value in wanted if name not in given and _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def as_flags(options: Options) -> str:
    return " ".join(f"--{name}={str(value).lower()}" for name, value in options.items())
