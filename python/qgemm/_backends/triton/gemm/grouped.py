"""Grouped products: a schedule of tiles, then one kernel, whose tile is chosen here."""

from typing import NamedTuple

import torch
from torch import Tensor

from qgemm._backends.encodings import PACKED_E2M1
from qgemm._backends.protocol import BLOCK, Projection, ceil_div
from qgemm._backends.triton.formats.codes import as_bytes
from qgemm._backends.triton.gemm import mx_experts, schedule
from qgemm._backends.triton.gemm.grouped_kernel import grouped_gemm
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import adjacent_columns, launch

_LINE = 128  # bytes of a row in a step of K: the widest swizzle, and one block of FP8
_VECTOR = 16  # Triton's loads are wide only where sizes and strides are multiples of this
_FULL_ROWS = 64  # of Hopper's matrix instruction
_ROOMY = 200 * 1024  # bytes of shared memory for two programs with deep pipelines
_CRAMPED = 99 * 1024  # with less, no tile has a side of 128
_SHORT = 4  # steps of K, up to which a tile's time is mostly its start and its end
_LONG = 16  # steps of K, from which the start and the end no longer matter


class _Tiling(NamedTuple):
    columns: int
    warps: int
    stages: int
    lines: int = 1  # in a step


def grouped_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    ends: Tensor,
    bias: Tensor | None,
) -> None:
    if b_scales is not None and b_scales.dim() == 3:
        b_scales = b_scales.mT
    projection, m = Projection(b.mT, b_scales, bias), a.shape[0]
    tiles = schedule.from_ends(ends, m, tile_rows(m, len(ends), projection), rest=True)
    multiply(out, a, a_scales, projection, tiles)


def problems_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    starts: Tensor,
    problem_sizes: Tensor,
) -> None:
    projection, (m, n) = Projection(b.mT, b_scales, None), out.shape
    rows = tile_rows(m, len(starts), projection)
    multiply(
        out, a, a_scales, projection, schedule.from_problems(starts, problem_sizes, n, m, rows)
    )


def _is_block_scaled(projection: Projection) -> bool:
    return projection.scales is not None and projection.scales.dim() == 3


def _needs_decoding(weight: Tensor) -> bool:
    return weight.itemsize == 1 and weight.dtype != torch.int8 and not traits.of(weight.device).fp8


def _needs_small_tiles(weight: Tensor) -> bool:
    """Decoded operands take twice the room, and narrow loads an address for each element."""
    cramped = traits.of(weight.device).shared_memory < _CRAMPED
    return cramped or weight.shape[2] % _VECTOR != 0 or _needs_decoding(weight)


def tile_rows(m: int, count: int, *projections: Projection) -> int:
    """The height of the tiles in which `m` rows, spread over `count` groups, meet `projections`."""
    # Block scales need a second accumulator. With 64 rows two programs still share a processor,
    # and one scales its sums while the other multiplies.
    low = any(_is_block_scaled(each) or _needs_small_tiles(each.weight) for each in projections)
    return schedule.tile_rows(m, count, 64 if low else 128)


def _tiling(projection: Projection, rows: int, slots: int) -> _Tiling:
    weight, blocks = projection.weight, _is_block_scaled(projection)
    (count, n, k), device = weight.shape, traits.of(weight.device)
    steps = ceil_div(k * weight.itemsize, _LINE)
    if _needs_small_tiles(weight):
        return _Tiling(64, warps=4, stages=3)
    if device.shared_memory < _ROOMY:
        return _Tiling(64, 4, 4) if rows < _FULL_ROWS else _Tiling(128, rows // 16, 3)
    if rows == 128:
        # One wide tile reads least from L2. Two narrower ones hide each other's start and end.
        wide = steps >= _LONG and slots >= 2 * count and slots * n >= 512 * device.processors
        return _Tiling(256, warps=8, stages=4) if wide else _Tiling(128, warps=4, stages=3)
    if steps <= _SHORT:
        return _Tiling(128, warps=4, stages=3)
    if rows == 64:
        return _Tiling(128, warps=4, stages=4)
    # Reading the weights is all that takes time. The fewer the programs, the more bytes each
    # must have on their way.
    if slots * ceil_div(n, 64) > 2 * device.processors:
        return _Tiling(64, warps=4, stages=5)
    return _Tiling(64, warps=4, stages=8) if blocks else _Tiling(64, warps=4, stages=5, lines=2)


def _strided(tensor: Tensor | None, rank: int) -> tuple[object, ...]:
    """A tensor and `rank` strides, which are 0 for the axes that it lacks."""
    strides = () if tensor is None else tensor.stride()
    return tensor, *strides, *(0,) * (rank - len(strides))


def multiply(
    out: Tensor,
    a: Tensor,
    a_scales: Tensor | None,
    projection: Projection,
    tiles: schedule.Schedule,
    *,
    gather: Tensor | None = None,
    topk: int = 1,
    scatter: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """Row r of a tile is row `gather[r] // topk` of `a`, and row `scatter[r]` of `out`.

    With an `activation`, `out` is the gated product of the two halves of the weight's rows.
    """
    weight, b_scales, bias = projection
    if weight.dtype == PACKED_E2M1:
        mx_experts.multiply(out, a, projection, tiles, gather, topk, scatter, activation)
        return
    slots, n, k = len(tiles.table), out.shape[1], a.shape[1]
    tiling, decoding = _tiling(projection, tiles.rows, slots), _needs_decoding(weight)
    a = adjacent_columns(a)
    # 8-bit tensor cores read along K, and gate and up rows alternate in a tile.
    if weight.stride(2) != 1 and (weight.itemsize == 1 or activation):
        weight = weight.contiguous()
    if decoding:
        a, weight = as_bytes(a), as_bytes(weight)
    channels = tiling.columns // 2 if activation else tiling.columns
    across, step = ceil_div(n, channels), tiling.lines * _LINE // weight.itemsize
    if not _is_block_scaled(projection):
        scaling = None if b_scales is None else "channels"
    else:
        scaling = "split_blocks" if activation and n % BLOCK % channels else "blocks"
    launch(
        grouped_gemm,
        slots * across,
        *(out, *out.stride(), a, a.stride(0), weight, *weight.stride()),
        *(n, k, tiles.table, slots, across, gather, topk, scatter),
        *(*_strided(a_scales, 2), *_strided(b_scales, 3), *_strided(bias, 2)),
        ROWS=tiles.rows,
        COLUMNS=tiling.columns,
        STEP=step,
        RAGGED=k % step != 0,
        SWAPPED=tiles.rows < _FULL_ROWS,
        SCALING=scaling,
        DECODING=decoding,
        ACTIVATION=activation,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
