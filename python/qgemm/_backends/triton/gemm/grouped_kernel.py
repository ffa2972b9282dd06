"""The grouped GEMM. A program computes some columns of one scheduled tile."""

import triton
import triton.language as tl

from qgemm._backends.triton.gemm.epilogue import epilogue, store_tile
from qgemm._backends.triton.gemm.gate import gate_pairs
from qgemm._backends.triton.gemm.mainloop import mainloop
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.schedule import read_slot


# Only what decides the width of the main loads and stores is specialised.
@triton.jit(
    do_not_specialize=[
        *("slots", "topk", "a_blocks_down", "a_blocks_right"),
        *("b_blocks_next", "b_blocks_down", "a_scales_stride"),
        *("b_scales_next", "b_scales_stride", "bias_next", "bias_stride", "first_program"),
    ],
    do_not_specialize_on_alignment=[
        *("gather", "scatter", "a_blocks", "b_blocks", "b_zero_points"),
        *("a_scales", "b_scales", "bias"),
    ],
)
def grouped_gemm(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    gather: tl.tensor,
    topk: tl.tensor,
    scatter: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    b: tl.tensor,
    b_next: tl.tensor,
    b_down: tl.tensor,
    b_right: tl.tensor,
    b_width: tl.tensor,
    a_blocks: tl.tensor,
    a_blocks_down: tl.tensor,
    a_blocks_right: tl.tensor,
    b_blocks: tl.tensor,
    b_blocks_next: tl.tensor,
    b_blocks_down: tl.tensor,
    b_blocks_right: tl.tensor,
    b_zero_points: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_next: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_next: tl.tensor,
    bias_stride: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SWAPPED: tl.constexpr,
    CLAMPED: tl.constexpr,
    RAGGED: tl.constexpr,
    MMA: tl.constexpr,
    PROMOTE: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    IN_ONE_BLOCK: tl.constexpr,
    SLICES: tl.constexpr = 1,
    ACTIVATION: tl.constexpr = None,
    GATED: tl.constexpr = False,
    GATE_LIMIT: tl.constexpr = None,
    UP_LIMIT: tl.constexpr = None,
    CLAMP: tl.constexpr = None,
) -> None:
    """A stack's `next` is its stride to the next group. The tiles of group -1 become zero.

    If GATED, `b` has 2n channels. A tile's columns are gate and up channels in turn, so
    that one thread holds both of a pair.
    """
    PAIR: tl.constexpr = 2 if GATED else 1
    WIDTH: tl.constexpr = COLUMNS // PAIR
    slot, place = tile_of(first_program + tl.program_id(0), slots, tl.cdiv(n, WIDTH))
    group, first, end = read_slot(table, slot)
    if first >= end:
        return
    real, group = group >= 0, tl.maximum(group, 0).to(tl.int64)

    # Past an edge, CLAMPED codes repeat the last row and need no mask.
    rows = first + tl.arange(0, ROWS)
    in_rows = rows < end
    a_rows = (tl.minimum(rows, end - 1) if CLAMPED else rows).to(tl.int64)
    out_rows = rows.to(tl.int64)
    if gather is not None:
        a_rows = (tl.load(gather + a_rows, mask=in_rows, other=0) // topk).to(tl.int64)
    if scatter is not None:
        out_rows = tl.load(scatter + out_rows, mask=in_rows, other=0).to(tl.int64)
    left = place.to(tl.int64) * WIDTH
    channels = left + tl.arange(0, COLUMNS) // PAIR
    in_channels = channels < n
    if CLAMPED:
        channels = tl.minimum(channels, n - 1)
    if GATED:
        channels += tl.where(tl.arange(0, COLUMNS) % PAIR == 1, n, 0)

    # Block scales never have a mask: past an edge, they are the first row's.
    a_offsets, b_offsets, up_offset = 0, 0, 0
    if a_blocks is not None:
        a_offsets = tl.where(in_rows, a_rows, 0) // A.value.block_rows * a_blocks_down
    if IN_ONE_BLOCK:
        b_offsets = group * b_blocks_next + left // B.value.block_rows * b_blocks_down
        up_offset = group * b_blocks_next + (left + n) // B.value.block_rows * b_blocks_down
    elif b_blocks is not None:
        b_offsets = tl.where(in_channels, channels, 0) // B.value.block_rows * b_blocks_down
        b_offsets += group * b_blocks_next
    # The epilogue's vectors arrive while the loop runs.
    if b_scales is not None:
        b_scales += group * b_scales_next + channels * b_scales_stride
        b_scales = tl.load(b_scales, mask=in_channels & real, other=0.0)
    if a_scales is not None:
        a_scales = tl.load(a_scales + a_rows * a_scales_stride, mask=in_rows & real, other=0.0)
    if bias is not None:
        bias += group * bias_next + channels * bias_stride
        bias = tl.load(bias, mask=in_channels & real, other=0.0)

    tile = mainloop(
        a + a_rows * a_down, None, None if CLAMPED else in_rows,
        k, a_blocks, a_offsets, a_blocks_right,
        b + group * b_next + channels * b_down, None, None if CLAMPED else in_channels,
        b_width, b_blocks, b_offsets, b_blocks_right,
        0, tl.where(real, tl.cdiv(k, STEP), 0), k,
        ROWS, COLUMNS, STEP, None, SWAPPED, RAGGED, MMA, PROMOTE, A, B, IN_ONE_BLOCK, SLICES,
        b_zero_points, b_right, up_offset if GATED else None,
    )  # fmt: skip
    tile = epilogue(
        tile, a_rows, channels, in_rows, in_channels, a_scales=a_scales, b_scales=b_scales,
        bias=bias, ACTIVATION=None if GATED else ACTIVATION,
        HEADROOM=A.value.headroom * B.value.headroom,
    )  # fmt: skip
    if GATED:
        tile = gate_pairs(tile, ACTIVATION, GATE_LIMIT, UP_LIMIT, CLAMP)
    columns = left + tl.arange(0, WIDTH)
    store_tile(tile, out_rows, columns, in_rows, columns < n, out, out_down, out_right)
