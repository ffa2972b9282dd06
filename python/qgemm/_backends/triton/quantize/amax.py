"""The scale of every row and of every column, from one pass over a stack of matrices."""

import triton
import triton.language as tl

from qgemm._backends.token_blocks import block_length
from qgemm._backends.triton.gemm.group_offsets import blocks_of
from qgemm._backends.triton.quantize.dual_kernel import UNSPECIALISED, load_tile
from qgemm._backends.triton.quantize.scales import magnitude_bits, symmetric_scale

FINISHED_CHANNELS = 64  # by one program of `channel_scales`
_LINES, _PARTS = tl.constexpr(FINISHED_CHANNELS), tl.constexpr(32)
_TOKEN_BLOCK = tl.constexpr(block_length("line"))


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
    of_rows: tl.tensor,
    of_columns: tl.tensor,
    programs: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The bits of each tile's largest magnitudes, as [stack, across, m] and [stack, down, k].

    Tiles go from last to first, so the pass that follows starts on what is still in L2.
    """
    program = programs - 1 - first_program - tl.program_id(0)
    tile, matrix, _, top, left, stop = load_tile(
        x, x_next, x_down, x_right, m, k, down, across, table, last_group, program, ROWS, COLUMNS
    )
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    bits, part = magnitude_bits(tile.to(tl.float32)), matrix * across + left // COLUMNS
    tl.store(of_rows + part * m + rows, tl.max(bits, 1), mask=rows < stop)
    band = (program // across).to(tl.int64)
    tl.store(of_columns + band * k + columns, tl.max(bits, 0), mask=columns < k)


@triton.jit(do_not_specialize=["parts", "lines", "shares", "first_program"])
def channel_scales(
    scales: tl.tensor,
    amaxes: tl.tensor,
    group_offsets: tl.tensor,
    parts: tl.tensor,
    lines: tl.tensor,
    shares: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    first_program: tl.tensor,
) -> None:
    """`scales` [count, lines], from each matrix's `parts` rows of `amaxes`, or each group's."""
    program = first_program + tl.program_id(0)
    index, line = program // shares, program % shares * _LINES + tl.arange(0, _LINES)
    if group_offsets is None:
        first, last = index * parts, (index + 1) * parts
    else:
        first, last = blocks_of(group_offsets, index, _TOKEN_BLOCK)
    highs = tl.zeros((_PARTS, _LINES), tl.int32)
    for start in range(first, last, _PARTS):
        part = start + tl.arange(0, _PARTS)[:, None]
        inside = (part < last) & (line[None, :] < lines)
        found = tl.load(amaxes + part.to(tl.int64) * lines + line[None, :], mask=inside, other=0)
        highs = tl.maximum(highs, found)
    amax = tl.max(highs, 0).to(tl.float32, bitcast=True)
    scale = symmetric_scale(amax, None, highest, 0.0, least_scale, False)
    tl.store(scales + index.to(tl.int64) * lines + line, scale, mask=line < lines)
