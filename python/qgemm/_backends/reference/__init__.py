"""The reference backend: plain PyTorch, for the CPU and for any device without kernels."""

from qgemm._backends.reference.affine import addmm
from qgemm._backends.reference.gradients import grouped_gradient, grouped_matmul
from qgemm._backends.reference.grouped import grouped_mm, problems_mm
from qgemm._backends.reference.moe import fused_moe
from qgemm._backends.reference.products import block_scaled_mm, matmul, scaled_mm
from qgemm._backends.reference.quantizers import quantize_static, quantize_tensor, quantize_tiles
from qgemm._backends.reference.routing import describe_problems, sort_choices
from qgemm._backends.reference.sums import reduce
from qgemm._backends.reference.two_way import (
    quantize_blocks,
    quantize_groups,
    quantize_hifloat8,
    quantize_lines,
    quantize_mx,
)

__all__ = [
    "addmm",
    "block_scaled_mm",
    "describe_problems",
    "fused_moe",
    "grouped_gradient",
    "grouped_matmul",
    "grouped_mm",
    "matmul",
    "problems_mm",
    "quantize_blocks",
    "quantize_groups",
    "quantize_hifloat8",
    "quantize_lines",
    "quantize_mx",
    "quantize_static",
    "quantize_tensor",
    "quantize_tiles",
    "reduce",
    "scaled_mm",
    "sort_choices",
]
