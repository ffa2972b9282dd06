"""The scale of every row and of every column, from one pass over a stack of matrices."""

import triton
import triton.language as tl

from qgemm._backends.triton.gemm.wgrad.group_offsets import blocks_of
from qgemm._backends.triton.quantize.dual_kernel import UNSPECIALISED, load_tile
from qgemm._backends.triton.quantize.scales import magnitude_bits, symmetric_scale
from qgemm._core.formats import BLOCK

FINISHED_ROWS = 64  # by one program of `row_scales`
_ROWS, _TILES = tl.constexpr(FINISHED_ROWS), tl.constexpr(32)
_TOKEN_BLOCK = tl.constexpr(BLOCK)  # the `block_length` of a format with a scale for each row


@triton.jit(do_not_specialize=[*UNSPECIALISED, "programs"])
def tile_amax(
    x: tl.tensor,
    x_next: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    table: tl.tensor,
    last_group: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    units: tl.tensor,
    of_rows: tl.tensor,
    of_columns: tl.tensor,
    programs: tl.tensor,
    first_program: tl.tensor,
    GATE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The bits of each tile's largest magnitudes, as [stack, across, m] and [stack, down, k].

    Tiles go from last to first, so the pass that follows starts on what is still in L2.
    """
    program = programs - 1 - first_program - tl.program_id(0)
    tile, matrix, _, top, left, stop, _ = load_tile(
        x, x_next, x_down, x_right, m, k, down, across, table, last_group,
        picks, weights, grad, units, program, GATE, INTERLEAVED, PTX, ROWS, COLUMNS,
    )  # fmt: skip
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    bits, strip = magnitude_bits(tile.to(tl.float32)), matrix * across + left // COLUMNS
    tl.store(of_rows + strip * m + rows, tl.max(bits, 1), mask=rows < stop)
    band = (program // across).to(tl.int64)
    tl.store(of_columns + band * k + columns, tl.max(bits, 0), mask=columns < k)


@triton.jit(do_not_specialize=["tiles", "size", "shares", "first_program"])
def row_scales(
    scales: tl.tensor,
    amax_bits: tl.tensor,
    offsets: tl.tensor,
    tiles: tl.tensor,
    size: tl.tensor,
    shares: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    first_program: tl.tensor,
) -> None:
    """`scales` [count, size], from each matrix's `tiles` rows of `amax_bits`, or each group's."""
    program = first_program + tl.program_id(0)
    index, row = program // shares, program % shares * _ROWS + tl.arange(0, _ROWS)
    if offsets is None:
        first, last = index * tiles, (index + 1) * tiles
    else:
        first, last = blocks_of(offsets, index, _TOKEN_BLOCK)
    highs = tl.zeros((_TILES, _ROWS), tl.int32)
    for start in range(first, last, _TILES):
        tile = start + tl.arange(0, _TILES)[:, None]
        inside = (tile < last) & (row[None, :] < size)
        found = tl.load(amax_bits + tile.to(tl.int64) * size + row[None, :], mask=inside, other=0)
        highs = tl.maximum(highs, found)
    amax = tl.max(highs, 0).to(tl.float32, bitcast=True)
    scale = symmetric_scale(amax, None, highest, 0.0, least_scale, False)
    tl.store(scales + index.to(tl.int64) * size + row, scale, mask=row < size)
