"""Quantizers on the native kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.hopper import layouts
from qgemm._backends.protocol import Tile
from qgemm._backends.rule import ScaleRule

_SATURATE = ScaleRule(-math.inf, math.inf)  # the conversion itself stops at the format's limits


def quantize_static(
    codes: Tensor, x: Tensor, scales: Tensor, tile: Tile, azp: Tensor | None
) -> None:
    _trace.kernel("quantize: by the given scales")
    _run(
        torch.ops.qgemm_hopper.quantize_static.default, codes, scales, azp, x, None, tile, _SATURATE
    )


def quantize_tensor(codes: Tensor, scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    _trace.kernel("quantize: find the tensor's scale")
    _trace.kernel("quantize: by that scale")
    tile = (x.shape[0], x.shape[1])
    _run(torch.ops.qgemm_hopper.quantize_tensor.default, codes, scale, None, x, None, tile, rule)


def quantize_tiles(
    codes: Tensor,
    scales: Tensor,
    x: Tensor,
    tile: Tile,
    rule: ScaleRule,
    azp: Tensor | None,
    scale_ub: Tensor | None,
) -> None:
    if _trace.active():
        _trace.kernel(f"quantize: a scale for each {tile[0]} x {tile[1]}")
    _run(torch.ops.qgemm_hopper.quantize_tiles.default, codes, scales, azp, x, scale_ub, tile, rule)


def _run(
    op: Callable[..., None],
    codes: Tensor,
    scales: Tensor,
    azp: Tensor | None,
    x: Tensor,
    scale_ub: Tensor | None,
    tile: Tile,
    rule: ScaleRule,
) -> None:
    target = layouts.writable(codes)
    op(target, scales, azp, layouts.readable(x), scale_ub, *tile, *rule)
    if target is not codes:
        codes.copy_(target)
