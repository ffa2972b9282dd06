"""`reduce`, one step after another in float32."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from qgemm._core import invariance, trace
from qgemm._core.formats import E8M0, FORMATS, MX_BLOCK, MX_NAN, UNSCALED, divide
from qgemm._core.problems import FLEX_LIMITS, LEAST_ACTUAL_SCALE, Callback, Reduce
from qgemm._core.sizes import strips

_MXFP8 = {
    dtype: dataclasses.replace(FORMATS["mxfp8_e4m3"], element=format.element, rule=format.rule)
    for dtype, format in UNSCALED.items()
    if dtype.itemsize == 1
}


def reduce(problem: Reduce) -> None:
    for callback in (problem.first, problem.second):
        if callback is not None and callback.is_jitted:
            raise ValueError(
                f"{callback.name} holds a @triton.jit function. On the reference backend it must "
                "hold a plain function of tensors."
            )
    trace.kernel("torch ops: scale, mask and sum, then the steps after the sum")
    values = _total(problem)
    if problem.first is not None:
        values = _apply(problem.first, values, problem.y.shape)
    # Nothing is written until both callbacks have returned.
    unscaled, limit = values, FLEX_LIMITS[problem.y.dtype]
    if problem.expected_scale is not None:
        values = values / _by_row(problem.expected_scale, len(values))[:, None]
        if problem.saturate_inf:
            values = values.clamp(-limit, limit)
    if problem.y_mxscale is not None:
        codes, scales, _ = _MXFP8[problem.y.dtype].quantize(values)
        is_nan = (scales == MX_NAN).repeat_interleave(MX_BLOCK, 1)[:, : codes.shape[1]]
        values = codes.float().masked_fill_(is_nan, torch.nan)
        problem.y_mxscale.copy_(scales)
    elif problem.second is not None:
        values = _apply(problem.second, values, problem.y.shape, target_dtype=problem.y.dtype)
    _record(problem, unscaled, limit)
    problem.y.copy_(values.clamp(-limit, limit) if problem.y.itemsize == 1 else values)


def _by_row(scales: Tensor, rows: int) -> Tensor:
    return scales.float().repeat_interleave(rows // len(scales))


def _total(problem: Reduce) -> Tensor:
    def as_terms(tensor: Tensor) -> Tensor:
        """`tensor` as [rows, terms, columns]."""
        return tensor.movedim(problem.dim, 1)

    x = as_terms(problem.x)
    if problem.picks is not None:
        x = x.gather(1, problem.picks[:, :, None].expand(-1, -1, x.shape[2]))
    total = x.new_empty(x.shape[0], x.shape[2], dtype=torch.float32)
    for rows in strips(len(x), x.shape[1] * x.shape[2]):
        terms = x[rows].to(torch.float32, copy=True)
        if problem.x_mxscale is not None:
            scales = E8M0.decode(as_terms(problem.x_mxscale)[rows], 0)
            terms *= scales.repeat_interleave(MX_BLOCK, 2)[:, :, : x.shape[2]]
        if problem.x_scale is not None:
            terms *= _by_row(problem.x_scale, len(x))[rows, None, None]
        if problem.scale is not None:
            terms *= as_terms(problem.scale).expand(x.shape)[rows]
        if problem.mask is not None:
            terms.masked_fill_(as_terms(problem.mask).expand(x.shape)[rows] == 0, 0)
        total[rows] = invariance.by_token(lambda each: each.sum(1), terms)
    return total.add_(0.0)  # so that no sum is -0, whose bits would show in the checksum


def _apply(callback: Callback, values: Tensor, shape: torch.Size, **keywords: Any) -> Tensor:
    result = callback.fn(values.clone(), *callback.args, **keywords)
    if not isinstance(result, Tensor):
        raise ValueError(f"{callback.name} returned {result!r}. It must return a tensor.")
    if result.shape != shape:
        raise ValueError(
            f"{callback.name} returned shape {tuple(result.shape)}. For a tile of shape "
            f"{tuple(values.shape)} and reduction_n={callback.shrink} it must be {tuple(shape)}."
        )
    return result.float()


def _record(problem: Reduce, values: Tensor, limit: float) -> None:
    if problem.actual_scale is not None:
        amax = values.abs().reshape(len(problem.actual_scale), -1).amax(1)
        amax = amax.nan_to_num(torch.inf, torch.inf)
        problem.actual_scale.clamp_(min=divide(amax, limit) + LEAST_ACTUAL_SCALE)
    if problem.checksum_scale is not None:
        bits = values.view(torch.int32).reshape(len(problem.checksum_scale), -1)
        problem.checksum_scale.add_(bits.sum(1).int())
