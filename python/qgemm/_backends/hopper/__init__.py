"""The Hopper backend: brings tensors to the layouts that the native kernels read, and runs them.

Triton serves the functions of the protocol that are not named here.
"""

from typing import Any

from qgemm._backends.hopper import portable
from qgemm._backends.hopper.grouped import fused_moe, grouped_mm, problems_mm
from qgemm._backends.hopper.mixed import matmul
from qgemm._backends.hopper.products import block_scaled_mm, scaled_mm
from qgemm._backends.hopper.quantizers import quantize_static, quantize_tensor, quantize_tiles
from qgemm._backends.protocol import Backend

__all__ = [
    "block_scaled_mm",
    "fused_moe",
    "grouped_mm",
    "matmul",
    "problems_mm",
    "quantize_static",
    "quantize_tensor",
    "quantize_tiles",
    "scaled_mm",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(Backend, name):
        raise AttributeError(name)
    return getattr(portable.backend("this op has no native kernel"), name)
