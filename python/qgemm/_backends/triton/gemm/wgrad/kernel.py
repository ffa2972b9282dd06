"""The weight gradient's kernel, for any device and any strides."""

import triton
import triton.language as tl

from qgemm._backends.triton.gemm.epilogue import epilogue, store_tile
from qgemm._backends.triton.gemm.mainloop import mma
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.wgrad.group_offsets import blocks_of


@triton.jit
def _load_step(
    matrix: tl.tensor,
    down: tl.tensor,
    right: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[ROWS, STEP] from row `first` and token `start`, with zeros from `count` and `end` on."""
    rows, tokens = first + tl.arange(0, ROWS)[:, None], start + tl.arange(0, STEP)[None, :]
    addresses = matrix + rows.to(tl.int64) * down + tokens.to(tl.int64) * right
    return tl.load(addresses, mask=(rows < count) & (tokens < end), other=0.0)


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
    a_scales, b_scales = a_scales + index * m, b_scales + index * n
    return epilogue(tile, rows, columns, rows < m, columns < n, a_scales, 1, b_scales, 1)


@triton.jit
def write_tile(
    tile: tl.tensor,
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    rows, columns = top + tl.arange(0, tile.shape[0]), left + tl.arange(0, tile.shape[1])
    in_rows, in_columns = rows < m, columns < n
    rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    if ACCUMULATE:
        tile = epilogue(
            tile, rows, columns, in_rows, in_columns,
            residual=out, residual_down=out_down, residual_right=out_right,
        )  # fmt: skip
    store_tile(tile, rows, columns, in_rows, in_columns, out, out_down, out_right)


@triton.jit
def span_of(
    offsets: tl.tensor, group: tl.tensor, tokens: tl.tensor, PADDING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a group begins and ends along K, if each is padded to blocks of PADDING tokens."""
    if offsets is None:
        begin, end = tl.zeros_like(group), tokens
    elif PADDING == 0:
        begin, end = tl.load(offsets + group), tl.load(offsets + group + 1)
    else:
        first, last = blocks_of(offsets, group, PADDING)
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
    offsets: tl.tensor,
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
    """A tile of one group's [m, n], summed over that group's span of K.

    Scales have a row for each "block" of PADDING, or for each group if they are a "row"'s.
    """
    program = first_program + tl.program_id(0)
    group = program // (down * across)
    tile_row, tile_column = tile_of(program % (down * across), down, across)
    top, left = tile_row * ROWS, tile_column * COLUMNS
    begin, end = span_of(offsets, group, tokens, PADDING)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(end - begin, STEP)):
        start = begin + step * STEP
        x = _load_step(a, a_down, a_right, top, m, start, end, ROWS, STEP)
        y = _load_step(b, b_down, b_right, left, n, start, end, COLUMNS, STEP)
        if SCALING == "block":
            term = tl.dot(x, tl.trans(y))
            total += scaled(term, a_scales, b_scales, start // PADDING, top, left, m, n)
        elif x.dtype.is_fp8():
            # The tensor cores keep few bits of an FP8 sum, so each step's is added in float32.
            total += tl.dot(x, tl.trans(y), max_num_imprecise_acc=STEP)
        else:
            total = mma(x, y, total)
    if SCALING == "row":  # an empty group takes no scale, since a tensor's might be NaN
        total = scaled(total, a_scales, b_scales, group, top, left, m, n)
        total = tl.where(begin < end, total, 0.0)
    rows = tl.where(begin < end, m, 0) if ACCUMULATE else m
    out += group.to(tl.int64) * out_next
    write_tile(total, out, out_down, out_right, top, left, rows, n, ACCUMULATE)
