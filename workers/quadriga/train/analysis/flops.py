"""The two figures behind model FLOPs utilisation (MFU): a step's FLOPs and a device's peak."""

import math
from typing import Any

import jax

from quadriga.train.core.jaxpr import inner_jaxprs, summed_size

# Dense bfloat16 FLOP/s by JAX's device_kind. docs/researcher/performance.md gives the sources.
PEAK_FLOPS_PER_SECOND = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA L40S": 362e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "NVIDIA B200": 2250e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5e": 197e12,
    "TPU v5": 459e12,
    "TPU v5p": 459e12,
    "TPU v6 lite": 918e12,
    "TPU v6e": 918e12,
}


def count_flops(program: Any) -> int:
    """Counts matrix products and convolutions, except those that a remat computes again.

    A branch counts as its costliest side, and a `while_loop` as one pass.
    """
    return sum(map(_flops_of, program.eqns))


def _flops_of(equation: Any) -> int:
    if "rematted_computation" in str(equation.source_info.name_stack):
        return 0
    params = equation.params
    if equation.primitive is jax.lax.dot_general_p:
        return int(2 * equation.outvars[0].aval.size * summed_size(equation))
    if equation.primitive is jax.lax.conv_general_dilated_p:
        kernel = equation.invars[1].aval
        terms = kernel.size // max(kernel.shape[params["dimension_numbers"].rhs_spec[0]], 1)
        # The gradient of a strided convolution's input multiplies mostly by inserted zeros.
        return int(2 * equation.outvars[0].aval.size * terms / math.prod(params["lhs_dilation"]))
    inner = max(map(count_flops, inner_jaxprs(equation)), default=0)
    return int(inner * params["length"]) if equation.primitive is jax.lax.scan_p else inner
