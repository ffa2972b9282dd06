"""The reference backend: plain PyTorch, for the CPU and for any device without kernels."""

from qgemm._backends.reference.affine import addmm
from qgemm._backends.reference.grouped import grouped_mm
from qgemm._backends.reference.moe import fused_moe
from qgemm._backends.reference.products import block_scaled_mm, scaled_mm
from qgemm._backends.reference.quantizers import quantize_static, quantize_tensor, quantize_tiles
from qgemm._backends.reference.sums import reduce

__all__ = [
    "addmm",
    "block_scaled_mm",
    "fused_moe",
    "grouped_mm",
    "quantize_static",
    "quantize_tensor",
    "quantize_tiles",
    "reduce",
    "scaled_mm",
]
