"""The reference backend: plain PyTorch, for the CPU and for any device without kernels."""

from qgemm._backends.reference.products import block_scaled_mm, scaled_mm
from qgemm._backends.reference.quantizers import quantize_static, quantize_tensor, quantize_tiles

__all__ = ["block_scaled_mm", "quantize_static", "quantize_tensor", "quantize_tiles", "scaled_mm"]
