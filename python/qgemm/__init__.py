"""Quantized matrix multiplication for PyTorch.

Importing qgemm also registers its ops under `torch.ops.qgemm`.
"""

from qgemm import hf, nn, sparse, training
from qgemm._backends import backend, batch_invariant, explain
from qgemm._core.quantized import QuantizedTensor
from qgemm._ops import (
    FnSpecs,
    InFlexData,
    OutFlexData,
    PostprocessFn,
    PrepackedWeight,
    addmm,
    foreach_scaled_mm,
    fused_mlp,
    fused_moe,
    fused_router,
    gate_quantize,
    grouped_mm,
    linear,
    matmul,
    prepack,
    quantize,
    quantize_dual,
    reduce,
    rms_norm_quantize,
    scaled_mm,
)

__version__ = "0.1.0"

__all__ = [
    "FnSpecs",
    "InFlexData",
    "OutFlexData",
    "PostprocessFn",
    "PrepackedWeight",
    "QuantizedTensor",
    "__version__",
    "addmm",
    "backend",
    "batch_invariant",
    "explain",
    "foreach_scaled_mm",
    "fused_mlp",
    "fused_moe",
    "fused_router",
    "gate_quantize",
    "grouped_mm",
    "hf",
    "linear",
    "matmul",
    "nn",
    "prepack",
    "quantize",
    "quantize_dual",
    "reduce",
    "rms_norm_quantize",
    "scaled_mm",
    "sparse",
    "training",
]
