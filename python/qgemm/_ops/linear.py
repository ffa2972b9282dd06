"""The private op under `qgemm.linear` and `qgemm.nn.Linear`: a quantizer, then a product."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _backends
from qgemm._backends.protocol import ALIGNMENT, BLOCK, Backend, ceil_div
from qgemm._backends.rule import E4M3, INT8
from qgemm._ops import checks, epilogue, limits
from qgemm._ops.library import op

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)

# A range without 0 could need a zero point so large that its correction overflows int32.
_INT8_RULE = INT8._replace(span_zero=True)


def _empty_result(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]))


@op(
    "_linear(Tensor x, Tensor weight, Tensor weight_scales, Tensor? bias, str? activation, "
    "bool asymmetric, Tensor? input_scale, Tensor? input_zero_point, Tensor? column_sums) "
    "-> Tensor",
    fake=_empty_result,
    starts_in_cpp=True,
)
def linear(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
    asymmetric: bool,
    input_scale: Tensor | None,
    input_zero_point: Tensor | None,
    column_sums: Tensor | None,
) -> Tensor:
    """`column_sums` is `weight.sum(1)` in int32, which zero points need, if the caller has it."""
    m, n, k = _checked_sizes(x, weight)
    b_scales = _canonical_scales(weight_scales, weight)
    bias = epilogue.bias_vector(bias, n)
    checks.one_of("activation", activation, epilogue.ACTIVATIONS)
    a_scales, azp = _static_parameters(input_scale, input_zero_point, asymmetric)
    int8, blocks = weight.dtype == torch.int8, b_scales.dim() == 2
    zero_points = asymmetric or azp is not None
    if int8:
        limits.int8_sum("weight", k, zero_points)
    azp_adj = _column_sums(weight, column_sums, asymmetric) if zero_points else None

    device = x.device
    backend = _backends.select("linear", device)
    result = _empty_result(x, weight)
    if not (m and n):
        return result
    out, x = (result, x) if x.dim() == 2 else (result.view(m, n), x.reshape(m, k))
    code_dtype = torch.int8 if int8 else torch.float8_e4m3fn
    codes = torch.empty_strided((m, k), (_padded(k, 1), 1), dtype=code_dtype, device=device)

    if not k:
        a_scales, azp_adj, azp = x.new_ones(1, dtype=torch.float32), None, None
    elif a_scales is not None:
        backend.quantize_static(codes, x, a_scales.view(1, 1), (m, k), azp)
    elif blocks:
        a_scales = _quantize_blocks(backend, codes, x)
    else:
        a_scales, azp = _quantize_tokens(backend, codes, x, asymmetric)

    b = weight.t()
    if not blocks:
        backend.scaled_mm(out, codes, b, a_scales, b_scales, bias, azp_adj, azp, activation, True)
        return result
    if a_scales.dim() == 1:
        a_scales = a_scales.expand(m, b_scales.shape[0])
    backend.block_scaled_mm(out, codes, b, a_scales, b_scales, bias, activation)
    return result


def _padded(count: int, itemsize: int) -> int:
    return count + -count % (ALIGNMENT // itemsize)


def _quantize_tokens(
    backend: Backend, codes: Tensor, x: Tensor, asymmetric: bool
) -> tuple[Tensor, Tensor | None]:
    m, k = x.shape
    scales = x.new_empty((m, 1), dtype=torch.float32)
    azp = x.new_empty((m, 1), dtype=torch.int32) if asymmetric else None
    rule = _INT8_RULE if codes.dtype == torch.int8 else E4M3
    backend.quantize_tiles(codes, scales, x, (1, k), rule, azp, None)
    return scales.view(m), None if azp is None else azp.view(m)


def _quantize_blocks(backend: Backend, codes: Tensor, x: Tensor) -> Tensor:
    """The scales are column-major, since a step of the product reads one column of them."""
    m, k = x.shape
    shape, strides = (m, ceil_div(k, BLOCK)), (1, _padded(m, torch.float32.itemsize))
    scales = torch.empty_strided(shape, strides, dtype=torch.float32, device=x.device)
    backend.quantize_tiles(codes, scales, x, (1, BLOCK), E4M3, None, None)
    return scales


def _checked_sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int]:
    checks.dtype("x", x, checks.FLOATS)
    checks.dtype("weight", weight, checks.CODES)
    if weight.dim() != 2:
        raise checks.bad_shape("weight", weight, "rank 2: (N, K)")
    n, k = limits.matrix("weight", weight.shape)
    m, columns = limits.matrix("x", x.shape) if x.dim() else (0, None)
    if columns != k:
        raise checks.bad_shape("x", x, f"shape (..., {k})", weight=weight)
    limits.result("x", m, "weight", n)
    return m, n, k


def _canonical_scales(scales: Tensor, weight: Tensor) -> Tensor:
    """The weight's scales as a product's `b_scales`: 2-D only if they are block scales."""
    checks.dtype("weight_scales", scales, checks.FLOATS)
    n, k = weight.shape
    if scales.shape in ((n, 1), (n,)) or scales.numel() == 1:
        return epilogue.vector(epilogue.float32(scales))
    blocks = (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
    if scales.shape != blocks:
        wanted = (
            f"one element, shape ({n},) or ({n}, 1) for per-channel scales, or shape {blocks} "
            "for FP8 block scales"
        )
        raise checks.bad_shape("weight_scales", scales, wanted, weight=weight)
    checks.dtype("weight", weight, checks.FP8, " when weight_scales are block scales")
    return epilogue.float32(scales).t()


def _static_parameters(
    scale: Tensor | None, zero_point: Tensor | None, asymmetric: bool
) -> tuple[Tensor | None, Tensor | None]:
    if scale is None:
        if zero_point is not None:
            raise ValueError("input_zero_point is given without input_scale, which it needs.")
        return None, None
    scale = epilogue.float32(checks.scalar("input_scale", scale, checks.FLOATS))
    if zero_point is not None:
        return scale, checks.scalar("input_zero_point", zero_point, _INTEGERS).int()
    if asymmetric:
        raise ValueError("asymmetric is set with a static input_scale, so give input_zero_point.")
    return scale, None


def _column_sums(weight: Tensor, given: Tensor | None, asymmetric: bool) -> Tensor:
    cause = " when asymmetric is set" if asymmetric else " when input_zero_point is given"
    checks.dtype("weight", weight, checks.INT8, cause)
    if given is None:
        return weight.sum(1, dtype=torch.int32)
    return epilogue.column_sums("column_sums", given, weight.shape[0])
