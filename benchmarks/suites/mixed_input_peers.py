"""Peers for mixed-input GEMMs. Each packs its own copy of a weight, and returns its call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from contest import vllm_module
from qgemm import QuantizedTensor
from qgemm._core.formats import FORMATS

Call = Callable[[], Tensor]
_UTILS = "model_executor.layers.quantization.utils"
_TYPES = {"int4": "uint4b8", "uint4": "uint4", "int8": "uint8b128"}  # as vLLM names the codes
_TO_UNSIGNED = {"int4": 0x88, "uint4": 0, "int8": 0x80}  # flipping each sign bit adds the bias


def _type(weight: QuantizedTensor) -> Any:
    return getattr(vllm_module("scalar_type").scalar_types, _TYPES[weight.format])


def _unsigned(weight: QuantizedTensor) -> Tensor:
    return weight.data.view(torch.uint8) ^ _TO_UNSIGNED[weight.format]


def _group(weight: QuantizedTensor) -> int:
    return weight.shape[1] // weight.scales.shape[1]


def _marlin_parts(weight: QuantizedTensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    (n, k), words = weight.shape, _unsigned(weight).view(torch.int32).t().contiguous()
    bits, scales = FORMATS[weight.format].element.bits, weight.scales.t().to(dtype).contiguous()
    return (
        vllm_module("_custom_ops").gptq_marlin_repack(words, words.new_empty(0), k, n, bits),
        vllm_module(f"{_UTILS}.marlin_utils").marlin_permute_scales(scales, k, n, _group(weight)),
    )


def _marlin(x: Tensor, weight: QuantizedTensor) -> Call:
    utils, (n, k) = vllm_module(f"{_UTILS}.marlin_utils"), weight.shape
    zero_points = none = x.new_empty(0, dtype=torch.int32)
    if weight.zero_points is not None:
        grid = weight.zero_points.t().int().contiguous()
        zero_points = utils.marlin_zero_points(grid, len(grid), n, 4)
    parts = *_marlin_parts(weight, x.dtype), zero_points, none, none
    options = utils.marlin_make_workspace_new(x.device), _type(weight), n, k, True
    return lambda: utils.apply_gptq_marlin_linear(x, *parts, *options)


def _marlin_nvfp4(x: Tensor, weight: QuantizedTensor) -> Call:
    utils, (n, k) = vllm_module(f"{_UTILS}.marlin_utils_fp4"), weight.shape
    layer: Any = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = n, k
    layer.weight, layer.weight_scale, layer.params_dtype = weight.data, weight.scales, x.dtype
    layer.weight_global_scale = weight.global_scale
    utils.prepare_fp4_layer_for_marlin(layer)
    parts = layer.weight, layer.weight_scale, layer.weight_global_scale, layer.workspace
    return lambda: utils.apply_fp4_marlin_linear(x, *parts, n, k)


def _machete(x: Tensor, weight: QuantizedTensor) -> Call:
    ops, kind, scales = (
        vllm_module("_custom_ops"),
        _type(weight),
        weight.scales.t().to(x.dtype).contiguous(),
    )
    codes = ops.machete_prepack_B(_unsigned(weight).view(torch.int32).t(), x.dtype, kind, x.dtype)
    shifts = None if weight.zero_points is None else -scales * weight.zero_points.t()
    options = None, scales, shifts if shifts is None else shifts.contiguous(), _group(weight)
    return lambda: ops.machete_mm(x, codes, kind, *options)


def _cutlass_w4a8(x: Tensor, weight: QuantizedTensor) -> Call:
    """Its group scales are E4M3, under one for each channel that keeps 8 times any in range."""
    ops, fp8, scales = vllm_module("_custom_ops"), torch.float8_e4m3fn, weight.scales.float()
    channels = 8 * scales.abs().amax(1, keepdim=True) / torch.finfo(fp8).max
    groups = torch.ops._C.cutlass_pack_scale_fp8((scales / channels).to(fp8).t().contiguous())
    codes = torch.ops._C.cutlass_encode_and_reorder_int4b(weight.data.view(torch.int32).t())

    def call() -> Tensor:
        a, tokens = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return ops.cutlass_w4a8_mm(a, codes, groups, _group(weight), channels, tokens)

    return call


def _torch(x: Tensor, weight: QuantizedTensor) -> Call:
    """It holds a pair's first code in the high nibble. A value is (code - 8) * scale + shift."""
    pairs, scales = _unsigned(weight), weight.scales.float()
    codes = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    shifts = scales * (0 if weight.zero_points is None else 8 - weight.zero_points.float())
    table = torch.stack((scales.t(), shifts.t()), 2).to(x.dtype).contiguous()
    return lambda: torch._weight_int4pack_mm(x, codes, _group(weight), table)


_INTEGER: dict[str, Callable[[Tensor, QuantizedTensor], Call]] = {
    "Marlin": _marlin,
    "Machete": _machete,
}
# By the weight's format and the activations that `prepack` is asked for.
DENSE: dict[tuple[str, str], dict[str, Callable[[Tensor, QuantizedTensor], Call]]] = {
    ("int4", "16bit"): _INTEGER | {"torch": _torch},
    ("uint4", "16bit"): _INTEGER | {"torch": _torch},
    ("int8", "16bit"): _INTEGER,
    ("nvfp4", "16bit"): {"Marlin": _marlin_nvfp4},
    ("int4", "fp8"): {"vLLM CUTLASS": _cutlass_w4a8},
}


def marlin_layer(
    x: Tensor, w13: list[QuantizedTensor], w2: list[QuantizedTensor], weights: Tensor
) -> Callable[[Tensor], Tensor]:
    """Its MoE layer, which takes the router's choices."""

    def stacked(matrices: list[QuantizedTensor]) -> list[Tensor]:
        parts = (_marlin_parts(matrix, x.dtype) for matrix in matrices)
        return [torch.stack(each) for each in zip(*parts, strict=True)]

    (first, first_scales), (second, second_scales) = stacked(w13), stacked(w2)
    operands = x, first, second, None, None, first_scales, second_scales, weights
    layer = vllm_module("model_executor.layers.fused_moe.experts.marlin_moe").fused_marlin_moe
    workspace = vllm_module(f"{_UTILS}.marlin_utils").marlin_make_workspace_new(x.device, 4)
    kind = _type(w13[0]).id
    return lambda ids: layer(*operands, ids, kind, workspace=workspace)
