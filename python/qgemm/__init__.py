"""Quantized matrix multiplication for PyTorch.

Importing qgemm also registers its ops under `torch.ops.qgemm`.
"""

from qgemm import nn
from qgemm._backends import backend
from qgemm._explain import explain
from qgemm._products import linear, scaled_mm
from qgemm._quantized import QuantizedTensor, quantize

__version__ = "0.1.0"

__all__ = [
    "QuantizedTensor",
    "__version__",
    "backend",
    "explain",
    "linear",
    "nn",
    "quantize",
    "scaled_mm",
]
