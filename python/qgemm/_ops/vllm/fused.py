"""vLLM's quantizers that start with a norm or a gate. Each rounds as vLLM's own kernel does."""

import torch
from torch import Tensor

from qgemm._core import checks
from qgemm._core.formats import FORMATS, Format, ScaleRule
from qgemm._core.problems import Glu, Norm, SumOrder
from qgemm._core.sizes import ceil_div
from qgemm._ops import arguments, outputs
from qgemm._ops.library import op
from qgemm._ops.vllm import quantizers, sum_orders

_FP8, _INT8 = FORMATS["fp8"], FORMATS["int8"]
_STATIC = _FP8.with_one_scale()
# The format and the rule for each dtype of codes, with vLLM's least scales.
_DYNAMIC = {
    _FP8.dtype: (_FP8, quantizers.FP8_TOKEN_RULE),
    _INT8.dtype: (_INT8, _INT8.rule._replace(least_scale=torch.finfo(torch.float32).eps)),
}
_GROUP_SIZES = (64, 128)
_DYNAMIC_NORM = (
    "Tensor! result, Tensor input, Tensor weight, Tensor! scale, float epsilon, "
    "Tensor? scale_ub=None, Tensor!? residual=None"
)


@op(
    "rms_norm_static_fp8_quant(Tensor! result, Tensor input, Tensor weight, Tensor scale, "
    "float epsilon) -> ()",
    starts_in_cpp=True,
)
def rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    _static_norm("rms_norm_static_fp8_quant", result, input, None, weight, scale, epsilon)


@op(
    "fused_add_rms_norm_static_fp8_quant(Tensor! result, Tensor input, Tensor! residual, "
    "Tensor weight, Tensor scale, float epsilon) -> ()",
    starts_in_cpp=True,
)
def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    name = "fused_add_rms_norm_static_fp8_quant"
    _static_norm(name, result, input, residual, weight, scale, epsilon)


def _static_norm(
    name: str,
    result: Tensor,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
) -> None:
    x = quantizers.checked_input(input, "result", result, _FP8)
    arguments.norm("input", input, "weight", weight, epsilon, residual)
    scale = checks.scalar("scale", scale, checks.FLOAT32)
    written = {"result": result, "residual": residual}
    outputs.check_writable(written, input=input, weight=weight, scale=scale)
    order = sum_orders.static(x, residual is not None)
    norm = Norm(weight, epsilon, residual, rounds_result=True, order=order)
    quantizers.run(name, result, scale, x, _STATIC, _FP8.rule, static=True, prologue=norm)


@op(f"rms_norm_dynamic_per_token_quant({_DYNAMIC_NORM}) -> ()", starts_in_cpp=True)
def rms_norm_dynamic_per_token_quant(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    format, rule = _dynamic("result", result)
    x = quantizers.checked_input(input, "result", result, format)
    quantizers.check_per_token("scale", scale, checks.FLOAT32, input)
    order = sum_orders.per_token(x)
    norm, scale_ub = _dynamic_norm(result, input, weight, scale, epsilon, scale_ub, residual, order)
    name, format = "rms_norm_dynamic_per_token_quant", _after_norm(format)
    quantizers.run(name, result, scale, x, format, rule, scale_ub=scale_ub, prologue=norm)


@op(
    f"rms_norm_per_block_quant({_DYNAMIC_NORM.replace('=None', '')}, int group_size, "
    "bool is_scale_transposed) -> ()",
    starts_in_cpp=True,
)
def rms_norm_per_block_quant(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    group_size: int,
    is_scale_transposed: bool,
) -> None:
    format, rule = _dynamic("result", result)
    x = quantizers.checked_input(input, "result", result, format)
    scale = _block_scales("scale", scale, input, x.shape, group_size, is_scale_transposed)
    order = sum_orders.per_block(x)
    norm, scale_ub = _dynamic_norm(result, input, weight, scale, epsilon, scale_ub, residual, order)
    name, format = "rms_norm_per_block_quant", _after_norm(format.with_block((1, group_size)))
    quantizers.run(name, result, scale, x, format, rule, scale_ub=scale_ub, prologue=norm)


def _dynamic_norm(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    order: SumOrder,
) -> tuple[Norm, Tensor | None]:
    arguments.norm("input", input, "weight", weight, epsilon, residual)
    scale_ub = None if scale_ub is None else checks.scalar("scale_ub", scale_ub, checks.FLOAT32)
    written = {"result": result, "scale": scale, "residual": residual}
    outputs.check_writable(written, input=input, weight=weight, scale_ub=scale_ub)
    norm = Norm(weight, epsilon, residual, order=order)
    return norm._replace(rounds_sum=False, rounds_normal=True, rounds_result=True), scale_ub


def _after_norm(format: Format) -> Format:
    return format.with_reciprocals() if format.dtype == torch.int8 else format


@op("silu_and_mul_quant(Tensor! result, Tensor input, Tensor scale) -> ()", starts_in_cpp=True)
def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    x = quantizers.checked_input(input, "result", result, _FP8, gated=True)
    scale = checks.scalar("scale", scale, checks.FLOAT32)
    outputs.check_writable({"result": result}, input=input, scale=scale)
    name, gate = "silu_and_mul_quant", Glu("silu", rounds=True)
    quantizers.run(name, result, scale, x, _STATIC, _FP8.rule, static=True, prologue=gate)


@op(
    "silu_and_mul_per_block_quant(Tensor! out, Tensor input, Tensor! scales, int group_size, "
    "Tensor? scale_ub=None, bool is_scale_transposed=False) -> ()",
    starts_in_cpp=True,
)
def silu_and_mul_per_block_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> None:
    format, rule = _dynamic("out", out)
    x = quantizers.checked_input(input, "out", out, format, gated=True)
    shape = len(x), out.shape[-1]
    scales = _block_scales("scales", scales, input, shape, group_size, is_scale_transposed)
    outputs.check_writable({"out": out, "scales": scales}, input=input, scale_ub=scale_ub)
    if scale_ub is not None:  # this op's is a bound on the scale, and not on amax
        scale_ub = checks.scalar("scale_ub", scale_ub, checks.FLOAT32) * rule.highest
    name, format = "silu_and_mul_per_block_quant", format.with_block((1, group_size))
    quantizers.run(name, out, scales, x, format, rule, scale_ub=scale_ub, prologue=Glu("silu"))


def _dynamic(name: str, codes: Tensor) -> tuple[Format, ScaleRule]:
    checks.dtype(name, codes, tuple(_DYNAMIC))
    return _DYNAMIC[codes.dtype]


def _block_scales(
    name: str, scales: Tensor, input: Tensor, shape: tuple[int, ...], size: int, transposed: bool
) -> Tensor:
    """With a row for each token. Transposed ones may come as dense [groups, tokens] instead."""
    checks.one_of("group_size", size, _GROUP_SIZES)
    m, k = shape
    if transposed and scales.shape == (ceil_div(k, size), m) and scales.is_contiguous():
        scales = scales.t()
    quantizers.check_per_group(name, scales, input, k, size)
    return scales
