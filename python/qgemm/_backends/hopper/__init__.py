"""The Hopper backend: brings tensors to the layouts that the native kernels read, and runs them."""

from qgemm._backends.hopper.products import block_scaled_mm, scaled_mm
from qgemm._backends.hopper.quantizers import quantize_static, quantize_tensor, quantize_tiles

__all__ = ["block_scaled_mm", "quantize_static", "quantize_tensor", "quantize_tiles", "scaled_mm"]
