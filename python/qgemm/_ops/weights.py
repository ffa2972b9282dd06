"""Quantizes a layer's weight, which is done once, and so may take longer for a smaller error."""

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._core import parts, sparsity
from qgemm._core.formats import FORMATS, Format, ScaleRule, Scheme
from qgemm._core.sizes import strips
from qgemm._ops.quantize import global_scale_of, quantize, quantize_rows

_WORKING_COPIES = 4  # of a strip of weights in float32, while two roundings are compared
# The shares of a group's range that are tried, by the bits of a code. At 7/8, INT4 reaches -8.
_SHARES = {4: [1 - step / 24 for step in range(10)], 8: [1 - step / 64 for step in range(6)]}
# E2M1's steps widen towards 6, so it may be better to put a group's amax lower, as far as 4.
_NVFP4_SHARES = (1.0, 0.85, 0.92, 1.08, 1.17, 1.27, 1.38, 1.5)
_USUAL_GLOBAL_SCALE, _USUAL_RANGE = 2.0**-7, 21 * 2**5  # for an amax from 2^-5 to 21


def quantize_weight(
    weight: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """A matrix's codes, scales, zero points and global scales [N], as `parts.pack` takes them."""
    format, weight = scheme.weight, weight.detach()
    if scheme.searches and not format.is_mx and format.block_rows == 1:
        return _searched(weight, format)
    if format.sparse:
        weight = sparsity.prune(functional.pad(weight, (0, -weight.shape[-1] % sparsity.GROUP)))
        format = FORMATS[format.name]
    quantized = quantize_rows(weight, format, "up", False)
    codes, scales = quantized.data, quantized.grid(quantized.scales)
    assert scales is not None
    if scheme.searches and format.is_mx:
        for rows in strips(len(weight), _WORKING_COPIES * weight.shape[1]):
            _clip_where_nearer(format, weight[rows], codes[rows], scales[rows])
    return codes, scales, None, None


def _searched(
    weight: Tensor, format: Format
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    stored = parts.zeros(format, weight.shape, weight.device, weight.dtype)
    codes, scales = stored["weight"], stored["weight_scale"]
    zero_points, global_scale = stored.get("weight_zero_point"), stored.get("weight_global_scale")
    if not weight.numel() or weight.is_meta:
        return codes, scales, zero_points, global_scale
    if global_scale is not None:
        global_scale.copy_(_shared_global_scale(weight, format))
    for rows in strips(len(weight), _WORKING_COPIES * weight.shape[1]):
        x = weight[rows].float()
        x = x if global_scale is None else x / global_scale[rows, None]
        best, points = _best_scales(x, format, scales.dtype)
        scales[rows], codes[rows] = best, format.encode(x, best, points, format.rule, False)
        if zero_points is not None and points is not None:
            zero_points[rows] = points
    return codes, scales, zero_points, global_scale


def _shared_global_scale(weight: Tensor, format: Format) -> Tensor:
    """A power of two, so that its reciprocal is exact, and the same one for all usual weights.

    vLLM joins q, k and v, and gate and up, under one global scale. E4M3 scales float, so a larger
    one than the weight needs loses nothing while they stay normal.
    """
    needed = global_scale_of(weight, format)
    power = ScaleRule(-1.0, 1.0, power_of_two=True).symmetric(needed)
    is_usual = (needed <= _USUAL_GLOBAL_SCALE) & (needed >= _USUAL_GLOBAL_SCALE / _USUAL_RANGE)
    return power.masked_fill(is_usual, _USUAL_GLOBAL_SCALE)


def _best_scales(x: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Each group's scale, as `dtype` holds it, and zero point, for the least squared error."""
    length = x.shape[1] if format.block is None else format.block[1]
    groups = functional.pad(x, (0, -x.shape[1] % length)).unflatten(1, (-1, length))
    extremes, by_group, rule = (
        torch.stack(groups.aminmax(dim=2), 2),
        format.with_whole_rows(),
        format.rule,
    )
    least = max(rule.least_scale, torch.finfo(dtype).tiny * torch.finfo(dtype).eps)
    shares = _NVFP4_SHARES if format.global_scale else _SHARES[format.element.bits]
    best: list[Tensor] = []
    for share in shares:
        scales, zero_points = by_group.find_scales(extremes * share, rule)
        scales = scales.float().clamp(min=least).to(dtype).float()
        points = torch.zeros_like(scales) if zero_points is None else zero_points.float()
        steps = groups / scales
        nearest = format.element.nearest(steps.clamp(rule.lowest - points, rule.highest - points))
        errors = torch.linalg.vector_norm(nearest.sub_(steps), dim=2, keepdim=True) * scales
        found = [errors, scales, points]
        best = (
            [torch.where(errors < best[0], *pair) for pair in zip(found, best, strict=True)]
            if best
            else found
        )
    zero_points = best[2][..., 0].to(format.zero_point_dtype) if format.zero_points else None
    return best[1][..., 0].to(dtype), zero_points


def _clip_where_nearer(format: Format, x: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Give each MX block the scale of rounding "floor" if its squared error is then less.

    With four bits, steps of half the size are often worth clipping the largest value.
    """
    assert format.block is not None
    k, length = x.shape[1], format.block[1]
    floor = quantize(x, format.name, rounding="floor")
    squares = (floor.dequantize() - x).square() - (format.dequantize(codes, scales, k) - x).square()
    nearer = functional.pad(squares, (0, -k % length)).view(*scales.shape, length).sum(2) < 0
    scales.copy_(torch.where(nearer, floor.scales, scales))
    nearer = nearer.repeat_interleave(format.width(length), 1)[:, : codes.shape[1]]
    codes.copy_(torch.where(nearer, floor.data, codes))
