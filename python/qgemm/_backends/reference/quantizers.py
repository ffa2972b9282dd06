"""Quantizers, as elementwise float32 arithmetic."""

import torch
from torch import Tensor
from torch.nn import functional

from qgemm import _trace
from qgemm._backends.protocol import Tile
from qgemm._backends.reference.strips import strips
from qgemm._backends.rule import NARROWEST_RANGE, ScaleRule

_EXPONENT_BITS = 0x7F800000
_FRACTION_BITS = 0x007FFFFF


def quantize_static(
    codes: Tensor, x: Tensor, scales: Tensor, tile: Tile, azp: Tensor | None
) -> None:
    _trace.kernel("torch ops: multiply by 1 / scale and round")
    limits = (torch.finfo if codes.is_floating_point() else torch.iinfo)(codes.dtype)
    inverses = scales.reciprocal()
    for rows in strips(*x.shape):
        tile_rows = torch.arange(rows.start, rows.stop, device=x.device) // tile[0]
        scaled = x[rows].float().unflatten(1, (-1, tile[1])) * inverses[tile_rows, :, None]
        codes[rows] = _encode(scaled, codes.dtype, limits.min, limits.max, azp).flatten(1)


def quantize_tensor(codes: Tensor, scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    find_tensor_scale(scale, x, rule)
    quantize_static(codes, x, scale.view(1, 1), (x.shape[0], x.shape[1]), None)


def find_tensor_scale(scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    _trace.kernel("torch ops: the tensor's largest magnitude")
    # Under autocast, `stack` refuses the other 16-bit dtype.
    amax = torch.stack([x[rows].abs().amax().float() for rows in strips(*x.shape)]).amax()
    scale.copy_(_symmetric_scales(amax, rule, None))


def quantize_tiles(
    codes: Tensor,
    scales: Tensor,
    x: Tensor,
    tile: Tile,
    rule: ScaleRule,
    azp: Tensor | None,
    scale_ub: Tensor | None,
) -> None:
    _trace.kernel("torch ops: each tile's scale, then divide and round")
    for rows in strips(len(x), x.shape[1], multiple=tile[0]):
        height, width = x[rows].shape
        tiles = _as_tiles(x[rows].float(), tile)
        first = rows.start // tile[0]
        tile_rows = slice(first, first + tiles.shape[0])
        if azp is None:
            amax = tiles.abs().amax((1, 3), keepdim=True)
            scale, zero_points = _symmetric_scales(amax, rule, scale_ub), None
        else:
            scale, zero_points = _asymmetric_scales(tiles, rule)
            azp[tile_rows] = zero_points[:, 0, :, 0]
        scales[tile_rows] = scale[:, 0, :, 0]
        encoded = _encode(tiles / scale, codes.dtype, rule.lowest, rule.highest, zero_points)
        codes[rows] = encoded.flatten(2).flatten(0, 1)[:height, :width]


def _as_tiles(x: Tensor, tile: Tile) -> Tensor:
    """`x` as [tiles down, rows, tiles across, columns]."""
    rows, columns = min(tile[0], x.shape[0]), min(tile[1], x.shape[1])
    below, right = -x.shape[0] % rows, -x.shape[1] % columns
    if below or right:
        # Repeating the edge leaves a ragged tile's range as it is.
        x = functional.pad(x[None], (0, right, 0, below), mode="replicate")[0]
    return x.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def _divide(x: Tensor, divisor: float) -> Tensor:
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    return x / torch.full_like(x, divisor)


def _symmetric_scales(amax: Tensor, rule: ScaleRule, scale_ub: Tensor | None) -> Tensor:
    amax = amax.clamp(min=rule.least_amax)
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub)
    scales = _divide(amax, rule.highest).clamp(min=rule.least_scale)
    if not rule.power_of_two:
        return scales
    raised = (scales.view(torch.int32) + _FRACTION_BITS) & _EXPONENT_BITS
    return torch.where(scales.isnan(), scales, raised.view(torch.float32))


def _asymmetric_scales(tiles: Tensor, rule: ScaleRule) -> tuple[Tensor, Tensor]:
    low, high = tiles.amin((1, 3), keepdim=True), tiles.amax((1, 3), keepdim=True)
    widen = (high - low <= NARROWEST_RANGE * torch.maximum(high, -low)) | rule.span_zero
    low = torch.where(widen, low.clamp(max=0), low)
    high = torch.where(widen, high.clamp(min=0), high)
    span = high - low
    scales = torch.where(span.isinf(), _divide(high, 255) - _divide(low, 255), _divide(span, 255))
    scales = scales.clamp(min=rule.least_scale)
    return scales, (-128 - low / scales).round().nan_to_num(0)


def _encode(
    scaled: Tensor, dtype: torch.dtype, lowest: float, highest: float, azp: Tensor | None
) -> Tensor:
    """Round and saturate `scaled`, which is overwritten."""
    if dtype.is_floating_point:
        return scaled.clamp_(lowest, highest).to(dtype)
    scaled.round_()
    if azp is not None:
        scaled += azp
    return scaled.clamp_(lowest, highest).nan_to_num_(0).to(dtype)
