"""A module an op: its public function, its schemas under `torch.ops.qgemm`, checks and fake kernel.

An op checks its arguments, makes a problem of them, and hands that to the dispatcher.
"""

from qgemm._backends import native
from qgemm._ops import vllm
from qgemm._ops.addmm import addmm
from qgemm._ops.arguments import bias_vector, group_bias
from qgemm._ops.autograd import marked, refusal, stored
from qgemm._ops.foreach_scaled_mm import foreach_scaled_mm
from qgemm._ops.fused_mlp import fused_mlp
from qgemm._ops.fused_quantize import (
    FUSED_FORMATS,
    GATE_QUANTIZE,
    RMS_NORM_QUANTIZE,
    gate_quantize,
    rms_norm_quantize,
)
from qgemm._ops.gemm import (
    check_by_weight,
    check_over_tokens,
    gemm,
    sum_each_group,
    wgrad,
    wgrad_add,
)
from qgemm._ops.linear import linear, scheme_linear
from qgemm._ops.matmul import as_operand, fields, matmul
from qgemm._ops.moe.fused_moe import fused_moe, scheme_moe
from qgemm._ops.moe.fused_router import fused_router
from qgemm._ops.moe.grouped_mm import grouped_mm
from qgemm._ops.prepacked import PrepackedWeight, plain_parts, prepack, prepack_parts
from qgemm._ops.quantize import (
    ROUNDINGS,
    quantize,
    quantize_both,
    quantize_dual,
    quantize_gate,
    quantize_rows,
)
from qgemm._ops.reduce import reduce, sum_rows
from qgemm._ops.reduce_options import FnSpecs, InFlexData, OutFlexData, PostprocessFn
from qgemm._ops.scaled_mm import scaled_mm
from qgemm._ops.weights import quantize_weight

__all__ = [
    "FUSED_FORMATS",
    "GATE_QUANTIZE",
    "RMS_NORM_QUANTIZE",
    "ROUNDINGS",
    "FnSpecs",
    "InFlexData",
    "OutFlexData",
    "PostprocessFn",
    "PrepackedWeight",
    "addmm",
    "as_operand",
    "bias_vector",
    "check_by_weight",
    "check_over_tokens",
    "fields",
    "foreach_scaled_mm",
    "fused_mlp",
    "fused_moe",
    "fused_router",
    "gate_quantize",
    "gemm",
    "group_bias",
    "grouped_mm",
    "linear",
    "marked",
    "matmul",
    "plain_parts",
    "prepack",
    "prepack_parts",
    "quantize",
    "quantize_both",
    "quantize_dual",
    "quantize_gate",
    "quantize_rows",
    "quantize_weight",
    "reduce",
    "refusal",
    "rms_norm_quantize",
    "scaled_mm",
    "scheme_linear",
    "scheme_moe",
    "stored",
    "sum_each_group",
    "sum_rows",
    "vllm",
    "wgrad",
    "wgrad_add",
]

native.load()
