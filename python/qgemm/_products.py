"""The public products: `scaled_mm` on codes, `linear` on activations, and `matmul` on either."""

import torch
from torch import Tensor

from qgemm import _ops
from qgemm._ops import checks
from qgemm._ops.matmul import Side
from qgemm._quantized import QuantizedTensor


def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: Tensor | None = None,
    *,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
    activation: str | None = None,
    fast_accum: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Compute `activation(a_scales * b_scales * (a @ b - azp * azp_adj) + bias)`, rounded once.

    Args:
        a: FP8 or INT8 codes, [..., M, K].
        b: Codes of the same kind, [K, N]. Column-major (`weight.t()`) needs no copy.
        a_scales: One element, one for each row, or [..., M, ceil(K/128)] for FP8 block scales.
        b_scales: One element, one for each column, or [ceil(K/128), ceil(N/128)].
        out_dtype: bfloat16, float16 or float32. `out`, if given, keeps its own dtype.
        bias: [N], of any float dtype.
        azp_adj: INT8 only, int32 [N]: the column sums of `b`. Without `azp`, those sums times
            the one zero point of `a`.
        azp: The int32 zero point of each row of `a`.
        activation: "relu", "gelu", "gelu_tanh" or "silu", applied in float32.
        fast_accum: If False, FP8 sums move from the tensor cores to float32 every 128 of K.
        out: Where to write the result, [..., M, N].
    """
    operands = (a, b, a_scales, b_scales, bias, azp_adj, azp, activation, fast_accum)
    if out is None:
        return _ops.SCALED_MM(out_dtype, *operands)
    _ops.SCALED_MM_OUT(out, *operands)
    return out


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    asymmetric: bool = False,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
) -> Tensor:
    """Quantize `x` and multiply it by a quantized weight. The result has the dtype of `x`.

    Args:
        x: bfloat16, float16 or float32 activations, [..., K].
        weight: FP8 or INT8 codes, [N, K].
        weight_scales: One element, [N] or [N, 1], and `x` is quantized per token; or
            [ceil(N/128), ceil(K/128)], and `x` is quantized per token and 128 of K.
        bias: [N], of any float dtype.
        activation: "relu", "gelu", "gelu_tanh" or "silu", applied in float32.
        asymmetric: INT8 only: give each token a zero point as well as a scale.
        input_scale: One static scale for all of `x`, in place of the dynamic ones.
        input_zero_point: INT8 only: the static zero point that goes with `input_scale`.
    """
    return _ops.LINEAR(
        x, weight, weight_scales, bias, activation, asymmetric, input_scale, input_zero_point, None
    )


def matmul(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """Compute `a @ b + bias` of the dequantized values, summed in float32 and rounded once.

    Args:
        a: [..., K], quantized along K in any format, or a bfloat16 or float16 tensor.
        b: [K, N], likewise. Column-major (`weight.t()`) needs no copy.
        out_dtype: bfloat16, float16 or float32. `out`, if given, keeps its own dtype.
        bias: [N], of any float dtype.
        out: Where to write the result, [..., N].
        accumulate: Add to what `out` holds, before the rounding.
    """
    inputs = (*_side("a", a), *_side("b", b), bias)
    if out is not None:
        _ops.MATMUL_OUT(out, accumulate, *inputs)
        return out
    if accumulate:
        raise ValueError("accumulate is True, but out is None. It must be the tensor to add to.")
    return _ops.MATMUL(out_dtype, *inputs)


def _side(name: str, given: Tensor | QuantizedTensor) -> Side:
    if isinstance(given, Tensor):
        return Side(given, None, None, None, given.shape, None)
    if not isinstance(given, QuantizedTensor):
        raise checks.bad_type(name, given, "a tensor or a QuantizedTensor")
    return Side(given.data, given.scales, given.format, given.axis, given.shape, given.block)
