"""Quantized matrix multiplication for PyTorch.

Importing qgemm also registers its ops under `torch.ops.qgemm`.
"""

from qgemm import hf, nn, training
from qgemm._addmm import addmm
from qgemm._backends import backend
from qgemm._explain import explain
from qgemm._grouped import fused_moe, grouped_mm
from qgemm._products import linear, matmul, scaled_mm
from qgemm._quantized import QuantizedTensor, quantize, quantize_dual
from qgemm._reduce import FnSpecs, InFlexData, OutFlexData, PostprocessFn, reduce

__version__ = "0.1.0"

__all__ = [
    "FnSpecs",
    "InFlexData",
    "OutFlexData",
    "PostprocessFn",
    "QuantizedTensor",
    "__version__",
    "addmm",
    "backend",
    "explain",
    "fused_moe",
    "grouped_mm",
    "hf",
    "linear",
    "matmul",
    "nn",
    "quantize",
    "quantize_dual",
    "reduce",
    "scaled_mm",
    "training",
]
