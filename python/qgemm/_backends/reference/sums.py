"""The fused sum, one step after another in float32."""

from typing import Any

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.encodings import MX_BLOCK, MX_ELEMENTS
from qgemm._backends.reduction import FLEX_LIMITS, LEAST_ACTUAL_SCALE, Callback, Reduction
from qgemm._backends.reference.codes import mx_divide, mx_values
from qgemm._backends.reference.strips import strips


def reduce(job: Reduction) -> None:
    for callback in (job.first, job.second):
        if callback is not None and callback.is_jitted:
            raise ValueError(
                f"{callback.name} holds a @triton.jit function. On the reference backend it must "
                "hold a plain function of tensors."
            )
    _trace.kernel("torch ops: scale, mask and sum, then the steps after the sum")
    values = _total(job)
    if job.first is not None:
        values = _apply(job.first, values, job.y.shape)
    # Nothing is written until both callbacks have returned.
    unscaled, limit = values, FLEX_LIMITS[job.y.dtype]
    if job.expected_scale is not None:
        values = values / job.expected_scale.float().view(1, 1)
        if job.saturate_inf:
            values = values.clamp(-limit, limit)
    if job.y_mxscale is not None:
        values = mx_divide(values, job.y_mxscale, MX_ELEMENTS[job.y.dtype], round_up=True)
    elif job.second is not None:
        values = _apply(job.second, values, job.y.shape, target_dtype=job.y.dtype)
    _record(job, unscaled, limit)
    job.y.copy_(values.clamp(-limit, limit) if job.y.itemsize == 1 else values)


def _total(job: Reduction) -> Tensor:
    def as_terms(tensor: Tensor) -> Tensor:
        """`tensor` as [rows, terms, columns]."""
        return tensor.movedim(job.dim, 1)

    x = as_terms(job.x)
    total = x.new_empty(x.shape[0], x.shape[2], dtype=torch.float32)
    for rows in strips(len(x), x.shape[1] * x.shape[2]):
        terms = x[rows].to(torch.float32, copy=True)
        if job.x_mxscale is not None:
            scales = mx_values(as_terms(job.x_mxscale)[rows])
            terms *= scales.repeat_interleave(MX_BLOCK, 2)[:, :, : x.shape[2]]
        if job.x_scale is not None:
            terms *= job.x_scale.view(1)
        if job.scale is not None:
            terms *= as_terms(job.scale).expand(x.shape)[rows]
        if job.mask is not None:
            terms.masked_fill_(as_terms(job.mask).expand(x.shape)[rows] == 0, 0)
        total[rows] = terms.sum(1)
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


def _record(job: Reduction, values: Tensor, limit: float) -> None:
    if job.actual_scale is not None:
        amax = values.abs().amax().nan_to_num(torch.inf, torch.inf)
        # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
        job.actual_scale.clamp_(min=amax / torch.full_like(amax, limit) + LEAST_ACTUAL_SCALE)
    if job.checksum_scale is not None:
        job.checksum_scale.add_(values.view(torch.int32).sum().int())
