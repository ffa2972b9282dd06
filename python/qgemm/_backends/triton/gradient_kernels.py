"""The kernels of `gradients`."""

import triton
import triton.language as tl

from qgemm._backends.encodings import MX_BLOCK
from qgemm._backends.protocol import BLOCK
from qgemm._backends.triton.codes import decode
from qgemm._backends.triton.edges import blocks_of
from qgemm._backends.triton.hifloat8 import hifloat8_values
from qgemm._backends.triton.mx import e2m1_values, mx_values
from qgemm._backends.triton.raster import tile_of
from qgemm._backends.triton.schedule import SLOT

_BLOCK, _MX_BLOCK = tl.constexpr(BLOCK), tl.constexpr(MX_BLOCK)
_FLOAT_STEP = tl.constexpr(32)


@triton.jit(do_not_specialize=["lines", "across", "first_program"])
def decode_lines(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    across: tl.tensor,
    first_program: tl.tensor,
    ELEMENT: tl.constexpr,
    LINES: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    """`values` [lines, length] from `codes` [lines, width]. Every tensor is contiguous."""
    program = first_program + tl.program_id(0)
    line = (program // across).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    part, real = program % across, line < lines
    STORED: tl.constexpr = LENGTH // 2 if ELEMENT == "e2m1" else LENGTH
    stored = part * STORED + tl.arange(0, STORED)[None, :]
    tile = tl.load(codes + line * width + stored, mask=real & (stored < width), other=0)
    if ELEMENT == "e2m1":
        tile = e2m1_values(tile)
    elif ELEMENT == "hifloat8":
        tile = hifloat8_values(tile)
    else:
        tile = decode(tile).to(tl.float32)
    if scales is not None:
        BLOCKS: tl.constexpr = LENGTH // _MX_BLOCK
        block, count = part * BLOCKS + tl.arange(0, BLOCKS)[None, :], tl.cdiv(length, _MX_BLOCK)
        powers = tl.load(scales + line * count + block, mask=real & (block < count), other=0)
        blocks = tl.reshape(tile, (LINES, BLOCKS, _MX_BLOCK)) * mx_values(powers)[:, :, None]
        tile = tl.reshape(blocks, (LINES, LENGTH))
    place = part * LENGTH + tl.arange(0, LENGTH)[None, :]
    tl.store(values + line * length + place, tile.to(tl.bfloat16), mask=real & (place < length))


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
    DESCRIBED: tl.constexpr,
) -> tl.tensor:
    """[LINES, STEP] from line `first` and place `start`, with zeros from `count` and `end` on."""
    if DESCRIBED:
        tile = lines.load([first, start])
    else:
        line, place = first + tl.arange(0, LINES)[:, None], start + tl.arange(0, STEP)[None, :]
        addresses = lines + line.to(tl.int64) * down + place.to(tl.int64) * right
        tile = tl.load(addresses, mask=(line < count) & (place < end), other=0.0)
    return tile


@triton.jit
def _load_scales(
    scales: tl.tensor,
    index: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    LINES: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> tl.tensor:
    """Those from line `first` on, in row `index` of [rows, count]. A descriptor sees it flat."""
    if DESCRIBED:
        loaded = scales.load([index * count + first])
    else:
        line = first + tl.arange(0, LINES)
        row = scales + tl.cast(index, tl.int64) * count
        loaded = tl.load(row + line, mask=line < count, other=0.0)
    return loaded


@triton.jit
def _add_step(
    total: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    x_scales: tl.tensor,
    y_scales: tl.tensor,
    SCALING: tl.constexpr,
) -> tl.tensor:
    if SCALING == "block":
        total += tl.dot(x, tl.trans(y)) * y_scales[None, :] * x_scales[:, None]
    elif x.dtype.primitive_bitwidth == 8:
        # The tensor cores keep few bits of an FP8 sum, so each step's is added in float32.
        total += tl.dot(x, tl.trans(y), max_num_imprecise_acc=_BLOCK)
    elif x.dtype == tl.float32:
        total = tl.dot(x, tl.trans(y), total, input_precision="ieee")
    else:
        total = tl.dot(x, tl.trans(y), total)
    return total


@triton.jit
def _write(
    total: tl.tensor,
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    group: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SCALING: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if SCALING == "line":  # noqa: SIM102
        if group >= 0:
            total *= _load_scales(b_scales, group, left, n, COLUMNS, False)[None, :]
            total *= _load_scales(a_scales, group, top, m, ROWS, False)[:, None]
    rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    results = out + rows.to(tl.int64) * out_down + columns.to(tl.int64) * out_right
    inside = (rows < m) & (columns < n)
    if ACCUMULATE:
        total += tl.load(results, mask=inside, other=0.0).to(tl.float32)
    tl.store(results, total.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tokens", "down", "across", "first_program"])
def group_sums(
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
    edges: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    tokens: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    first_program: tl.tensor,
    PADDING: tl.constexpr,
    SCALING: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DESCRIBED: tl.constexpr,
    ROWS: tl.constexpr,
    SLABS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PIN: tl.constexpr,
) -> None:
    """A tile of one group's [m, n], summed over that group's stretch of the lines of `a` and `b`.

    With PADDING, the lines hold `token_blocks` of that length. Scales are contiguous, with a row
    for each block or for each group.
    """
    program = first_program + tl.program_id(0)
    group = program // (down * across)
    tile_row, tile_column = tile_of(program % (down * across), down, across)
    top, left = tile_row * (ROWS * (1 + (SLABS == 2))), tile_column * COLUMNS * (1 + (SLABS == 3))
    if edges is None:
        begin, end = 0, tokens
    elif PADDING == 0:
        begin, end = tl.load(edges + group), tl.load(edges + group + 1)
    else:
        first, last = blocks_of(edges, group, PADDING)
        begin, end = first * PADDING, last * PADDING
    if ACCUMULATE:  # noqa: SIM102, as only the inner test is made at run time
        if begin == end:
            return

    upper, lower = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(0, tl.cdiv(end - begin, STEP), num_stages=STAGES):
        start = begin + step * STEP
        x_scales, y_scales = 1.0, 1.0
        if SCALING == "block":
            x_scales = _load_scales(a_scales, start // _BLOCK, top, m, ROWS, DESCRIBED)
            y_scales = _load_scales(b_scales, start // _BLOCK, left, n, COLUMNS, DESCRIBED)
        x = _load_lines(a, a_down, a_right, top, m, start, end, ROWS, STEP, DESCRIBED)
        y = _load_lines(b, b_down, b_right, left, n, start, end, COLUMNS, STEP, DESCRIBED)
        upper = _add_step(upper, x, y, x_scales, y_scales, SCALING)
        if SLABS > 1 and PIN:
            upper = tl.inline_asm_elementwise("", "=r,0", [upper], tl.float32, False, 1)
        if SLABS == 2:
            if SCALING == "block":
                x_scales = _load_scales(a_scales, start // _BLOCK, top + ROWS, m, ROWS, DESCRIBED)
            x = _load_lines(a, a_down, a_right, top + ROWS, m, start, end, ROWS, STEP, DESCRIBED)
            lower = _add_step(lower, x, y, x_scales, y_scales, SCALING)
        elif SLABS == 3:
            if SCALING == "block":
                y_scales = _load_scales(
                    b_scales, start // _BLOCK, left + COLUMNS, n, COLUMNS, DESCRIBED
                )
            y = _load_lines(
                b, b_down, b_right, left + COLUMNS, n, start, end, COLUMNS, STEP, DESCRIBED
            )
            lower = _add_step(lower, x, y, x_scales, y_scales, SCALING)
        if SLABS > 1 and PIN:
            lower = tl.inline_asm_elementwise("", "=r,0", [lower], tl.float32, False, 1)

    out += group.to(tl.int64) * out_next
    group = tl.where(begin == end, -1, group)  # its zeros take no scale, which might be NaN
    for slab in tl.static_range(1 + (SLABS > 1)):
        _write(
            lower if slab else upper, out, out_down, out_right, a_scales, b_scales, group,
            top + slab * ROWS * (SLABS == 2), left + slab * COLUMNS * (SLABS == 3), m, n, SCALING, ACCUMULATE, ROWS, COLUMNS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["bias", "bias_next", "bias_right", "across", "first_program"])
def float_product(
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
        x = _load_lines(a, a_down, a_right, top, end, start, k, TILE, _FLOAT_STEP, False)
        y = _load_lines(b, b_down, b_right, left, n, start, k, TILE, _FLOAT_STEP, False)
        total = _add_step(total, x, y, 1.0, 1.0, None)
    if bias is not None:
        columns = left + tl.arange(0, TILE)[None, :]
        addends = bias + index * bias_next + columns.to(tl.int64) * bias_right
        total += tl.load(addends, mask=real & (columns < n), other=0.0).to(tl.float32)
    _write(
        total, out, out_down, out_right, None, None, 0, top, left, end, n, None, False, TILE, TILE
    )
