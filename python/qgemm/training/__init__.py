"""Training in low precision: a linear layer's three GEMMs, dense and grouped."""

from qgemm.training._cache import cached_weights
from qgemm.training._convert import convert
from qgemm.training._dense import general_gemm, general_gemm_add, matmul_add
from qgemm.training._fsdp import enable_fp8_all_gather
from qgemm.training._grouped import (
    GroupedTensor,
    general_grouped_gemm,
    general_grouped_gemm_add_,
    general_grouped_gemm_for_grouped_tensor,
    out_add_biases,
)
from qgemm.training._layers import GroupedLinear, Linear, MXFP8MatMul
from qgemm.training._recipe import Recipe, autocast, checkpoint

__all__ = [
    "GroupedLinear",
    "GroupedTensor",
    "Linear",
    "MXFP8MatMul",
    "Recipe",
    "autocast",
    "cached_weights",
    "checkpoint",
    "convert",
    "enable_fp8_all_gather",
    "general_gemm",
    "general_gemm_add",
    "general_grouped_gemm",
    "general_grouped_gemm_add_",
    "general_grouped_gemm_for_grouped_tensor",
    "matmul_add",
    "out_add_biases",
]
