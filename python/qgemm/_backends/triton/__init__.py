"""The Triton backend, for accelerators other than Hopper. Importing it imports Triton."""

from qgemm._backends.triton.affine import addmm
from qgemm._backends.triton.gradients import grouped_gradient, grouped_matmul
from qgemm._backends.triton.grouped import grouped_mm, problems_mm
from qgemm._backends.triton.launch import INTERPRETED
from qgemm._backends.triton.mixed import matmul
from qgemm._backends.triton.moe import fused_moe
from qgemm._backends.triton.products import block_scaled_mm, scaled_mm
from qgemm._backends.triton.quantizers import quantize_static, quantize_tensor, quantize_tiles
from qgemm._backends.triton.routing import describe_problems, sort_choices
from qgemm._backends.triton.sums import reduce
from qgemm._backends.triton.two_way import (
    quantize_blocks,
    quantize_groups,
    quantize_hifloat8,
    quantize_lines,
    quantize_mx,
)

__all__ = [
    "INTERPRETED",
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
