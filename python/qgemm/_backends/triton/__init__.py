"""The Triton backend, for accelerators other than Hopper. Importing it imports Triton."""

from qgemm._backends.triton.launch import INTERPRETED
from qgemm._backends.triton.products import block_scaled_mm, scaled_mm
from qgemm._backends.triton.quantizers import quantize_static, quantize_tensor, quantize_tiles

__all__ = [
    "INTERPRETED",
    "block_scaled_mm",
    "quantize_static",
    "quantize_tensor",
    "quantize_tiles",
    "scaled_mm",
]
