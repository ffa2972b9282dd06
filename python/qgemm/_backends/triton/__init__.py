"""The Triton backend, for accelerators other than Hopper. Importing it imports Triton."""

from qgemm._backends.triton.gemm.addmm import addmm
from qgemm._backends.triton.gemm.dense import block_scaled_mm, scaled_mm
from qgemm._backends.triton.gemm.grouped import grouped_mm, problems_mm
from qgemm._backends.triton.gemm.mixed import matmul
from qgemm._backends.triton.gemm.sparse import sparse_mm
from qgemm._backends.triton.gemm.wgrad import grouped_gradient, grouped_matmul
from qgemm._backends.triton.moe.layer import fused_moe
from qgemm._backends.triton.moe.routing import describe_problems, sort_choices
from qgemm._backends.triton.quantize.dual import (
    quantize_blocks,
    quantize_groups,
    quantize_hifloat8,
    quantize_lines,
    quantize_mx,
)
from qgemm._backends.triton.quantize.rowwise import quantize_static, quantize_tensor, quantize_tiles
from qgemm._backends.triton.reduce.launcher import reduce
from qgemm._backends.triton.runtime.launch import INTERPRETED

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
    "sparse_mm",
]
