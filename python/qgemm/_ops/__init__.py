"""The ops under `torch.ops.qgemm`: their schemas, checks and fake kernels.

An op checks its arguments, brings them to the form of `_backends.protocol`, and calls a backend.
"""

import torch

from qgemm._backends.hopper import native
from qgemm._ops import (
    addmm,
    capabilities,
    cutlass_moe,
    fused_moe,
    gradients,
    grouped_mm,
    linear,
    matmul,
    quantize,
    quantizers,
    reduce,
    scaled_mm,
)

__all__ = [
    "addmm",
    "capabilities",
    "cutlass_moe",
    "fused_moe",
    "gradients",
    "grouped_mm",
    "linear",
    "matmul",
    "quantize",
    "quantizers",
    "reduce",
    "scaled_mm",
]

# The private ops under the public functions, looked up once to save host time.
FUSED_MOE = torch.ops.qgemm._fused_moe.default
GROUPED_GRADIENT = torch.ops.qgemm._grouped_gradient.default
GROUPED_GRADIENT_ADD = torch.ops.qgemm._grouped_gradient_add.default
GROUPED_MATMUL = torch.ops.qgemm._grouped_matmul.default
GROUPED_MM = torch.ops.qgemm._grouped_mm.default
GROUPED_MM_OUT = torch.ops.qgemm._grouped_mm_out.default
LINEAR = torch.ops.qgemm._linear.default
MATMUL = torch.ops.qgemm._matmul.default
MATMUL_OUT = torch.ops.qgemm._matmul_out.default
QUANTIZE = torch.ops.qgemm._quantize.default
QUANTIZE_DUAL = torch.ops.qgemm._quantize_dual.default
QUANTIZE_GROUPS = torch.ops.qgemm._quantize_groups.default
SCALED_MM = torch.ops.qgemm._scaled_mm.default
SCALED_MM_OUT = torch.ops.qgemm._scaled_mm_out.default

native.load()
