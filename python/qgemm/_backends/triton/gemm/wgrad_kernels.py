"""The kernels of `gradients`."""

import triton
import triton.language as tl

from qgemm._backends.protocol import BLOCK
from qgemm._backends.triton.gemm.group_offsets import blocks_of
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.schedule import SLOT

_BLOCK = tl.constexpr(BLOCK)
_FLOAT_STEP = tl.constexpr(32)


@triton.jit
def _load_lines(
    lines: tl.tensor,
    down: tl.tensor,
    right: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[LINES, STEP] from line `first` and place `start`, with zeros from `count` and `end` on."""
    line, place = first + tl.arange(0, LINES)[:, None], start + tl.arange(0, STEP)[None, :]
    addresses = lines + line.to(tl.int64) * down + place.to(tl.int64) * right
    return tl.load(addresses, mask=(line < count) & (place < end), other=0.0)


@triton.jit
def scaled(
    tile: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    index: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
) -> tl.tensor:
    """`tile` of [m, n], times its scales in row `index` of a dense [rows, m] and [rows, n]."""
    rows, columns = top + tl.arange(0, tile.shape[0]), left + tl.arange(0, tile.shape[1])
    index = tl.cast(index, tl.int64)
    of_rows = tl.load(a_scales + index * m + rows, mask=rows < m, other=0.0)
    of_columns = tl.load(b_scales + index * n + columns, mask=columns < n, other=0.0)
    return tile * of_columns[None, :] * of_rows[:, None]


@triton.jit
def write_tile(
    total: tl.tensor,
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    rows = top + tl.arange(0, total.shape[0])[:, None]
    columns = left + tl.arange(0, total.shape[1])[None, :]
    results = out + rows.to(tl.int64) * out_down + columns.to(tl.int64) * out_right
    inside = (rows < m) & (columns < n)
    if ACCUMULATE:
        total += tl.load(results, mask=inside, other=0.0).to(tl.float32)
    tl.store(results, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def stretch_of(
    group_offsets: tl.tensor, group: tl.tensor, tokens: tl.tensor, PADDING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a group begins and ends along lines of tokens, or of `token_blocks` of PADDING."""
    if group_offsets is None:
        begin, end = tl.zeros_like(group), tokens
    elif PADDING == 0:
        begin, end = tl.load(group_offsets + group), tl.load(group_offsets + group + 1)
    else:
        first, last = blocks_of(group_offsets, group, PADDING)
        begin, end = first * PADDING, last * PADDING
    return begin, end


@triton.jit(do_not_specialize=["tokens", "down", "across", "first_program"])
def wgrad(
    out: tl.tensor,
    out_next: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    a_right: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_down: tl.tensor,
    b_right: tl.tensor,
    b_scales: tl.tensor,
    group_offsets: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    tokens: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    first_program: tl.tensor,
    PADDING: tl.constexpr,
    SCALING: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile of one group's [m, n], summed over that group's stretch of the lines of `a` and `b`.

    Scales have a row for each "block", or for each group if they are a "line"'s.
    """
    program = first_program + tl.program_id(0)
    group = program // (down * across)
    tile_row, tile_column = tile_of(program % (down * across), down, across)
    top, left = tile_row * ROWS, tile_column * COLUMNS
    begin, end = stretch_of(group_offsets, group, tokens, PADDING)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(end - begin, STEP)):
        start = begin + step * STEP
        x = _load_lines(a, a_down, a_right, top, m, start, end, ROWS, STEP)
        y = tl.trans(_load_lines(b, b_down, b_right, left, n, start, end, COLUMNS, STEP))
        if SCALING == "block":
            total += scaled(tl.dot(x, y), a_scales, b_scales, start // _BLOCK, top, left, m, n)
        elif x.dtype.primitive_bitwidth == 8:
            # The tensor cores keep few bits of an FP8 sum, so each step's is added in float32.
            total += tl.dot(x, y, max_num_imprecise_acc=STEP)
        elif x.dtype == tl.float32:
            total = tl.dot(x, y, total, input_precision="ieee")
        else:
            total = tl.dot(x, y, total)
    if SCALING == "line":  # an empty group takes no scale, since a tensor's might be NaN
        total = tl.where(
            begin < end, scaled(total, a_scales, b_scales, group, top, left, m, n), 0.0
        )
    rows = tl.where(begin < end, m, 0) if ACCUMULATE else m
    out += group.to(tl.int64) * out_next
    write_tile(total, out, out_down, out_right, top, left, rows, n, ACCUMULATE)


@triton.jit(do_not_specialize=["bias", "bias_next", "bias_right", "across", "first_program"])
def grouped_gemm_fp32(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    a_right: tl.tensor,
    b: tl.tensor,
    b_next: tl.tensor,
    b_down: tl.tensor,
    b_right: tl.tensor,
    bias: tl.tensor,
    bias_next: tl.tensor,
    bias_right: tl.tensor,
    table: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    first_program: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Some columns of one scheduled tile of float32 rows. The tiles of group -1 become zero."""
    program = first_program + tl.program_id(0)
    entries, left = table + (program // across).to(tl.int64) * SLOT, program % across * TILE
    group, top, end = tl.load(entries), tl.load(entries + 1), tl.load(entries + 2)
    real, index = (group >= 0) & (top < end), tl.maximum(group, 0).to(tl.int64)
    total = tl.zeros((TILE, TILE), tl.float32)
    b += index * b_next
    for start in range(0, tl.where(real, k, 0), _FLOAT_STEP):
        x = _load_lines(a, a_down, a_right, top, end, start, k, TILE, _FLOAT_STEP)
        y = _load_lines(b, b_down, b_right, left, n, start, k, TILE, _FLOAT_STEP)
        total = tl.dot(x, tl.trans(y), total, input_precision="ieee")
    if bias is not None:
        columns = left + tl.arange(0, TILE)[None, :]
        addends = bias + index * bias_next + columns.to(tl.int64) * bias_right
        total += tl.load(addends, mask=real & (columns < n), other=0.0).to(tl.float32)
    write_tile(total, out, out_down, out_right, top, left, end, n, False)
