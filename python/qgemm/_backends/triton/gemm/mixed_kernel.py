"""The product of any two formats. Each step decodes a tile of both sides in registers.

An MX scale is a power of two, so it joins its codes, in bfloat16, before they are multiplied. A
float32 scale would round there: a block's multiplies each step's product, and a line's the total.
"""

import triton
import triton.language as tl

from qgemm._backends.encodings import MX_BLOCK
from qgemm._backends.protocol import BLOCK
from qgemm._backends.triton.formats.codes import decode
from qgemm._backends.triton.formats.hifloat8 import hifloat8_values
from qgemm._backends.triton.formats.mx import e2m1_values, mx_values
from qgemm._backends.triton.gemm.epilogue import load_vector
from qgemm._backends.triton.gemm.raster import tile_of

_BLOCK = tl.constexpr(BLOCK)
_MX_BLOCK = tl.constexpr(MX_BLOCK)


@triton.jit
def load_mx_scales(
    scales: tl.tensor,
    right: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    SCALING: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One step's bytes, of the lines whose first are at `scales`; or 0 if the side has none."""
    if SCALING == "mx":
        blocks = step * (STEP // _MX_BLOCK) + tl.arange(0, STEP // _MX_BLOCK)[None, :]
        addresses = scales[:, None] + blocks.to(tl.int64) * right
        loaded = tl.load(addresses, mask=blocks * _MX_BLOCK < k, other=0)
    else:
        loaded = tl.zeros((), tl.int32)
    return loaded


@triton.jit
def load_values(
    lines: tl.tensor,
    width: tl.tensor,
    scales: tl.tensor,
    step: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALING: tl.constexpr,
    MULTIPLIED: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[LINES, STEP] as they are MULTIPLIED, except that float16 stays as it is."""
    STORED: tl.constexpr = STEP // 2 if ELEMENT == "e2m1" else STEP
    places = step * STORED + tl.arange(0, STORED)[None, :]
    tile = tl.load(lines[:, None] + places, mask=places < width, other=0.0)
    CODED: tl.constexpr = ELEMENT != "bfloat16" and ELEMENT != "float16"
    if CODED and (MULTIPLIED == "bfloat16" or MULTIPLIED == "float16"):
        if ELEMENT == "e2m1":
            tile = e2m1_values(tile)
        elif ELEMENT == "hifloat8":
            tile = hifloat8_values(tile)
        elif ELEMENT == "int8":
            tile = tile.to(tl.float32)
        else:
            tile = decode(tile)
        if SCALING == "mx":
            blocks = tl.reshape(tile.to(tl.float32), (LINES, STEP // _MX_BLOCK, _MX_BLOCK))
            tile = tl.reshape(blocks * mx_values(scales)[:, :, None], (LINES, STEP))
        tile = tile.to(tl.float32).to(tl.bfloat16) if MULTIPLIED == "bfloat16" else tile
        tile = tile.to(tl.float16) if MULTIPLIED == "float16" else tile
    return tile


@triton.jit(
    do_not_specialize=[
        *("scales_down", "scales_right", "sharing", "count", "k", "across", "first_program")
    ],
    do_not_specialize_on_alignment=["scales"],
)
def decode_rows(
    out: tl.tensor,
    out_width: tl.tensor,
    data: tl.tensor,
    down: tl.tensor,
    width: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    sharing: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    first_program: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALING: tl.constexpr,
    MULTIPLIED: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes `count` lines of one side as `mixed_gemm` would multiply them."""
    program = first_program + tl.program_id(0)
    step, lines = program % across, (program // across).to(tl.int64) * LINES + tl.arange(0, LINES)
    read = tl.minimum(lines, count - 1)
    loaded = load_mx_scales(scales + read * scales_down, scales_right, step, k, SCALING, STEP)
    starts = data + read * down
    tile = load_values(starts, width, loaded, step, ELEMENT, SCALING, MULTIPLIED, LINES, STEP)
    lines, places = lines[:, None], step * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + lines * out_width + places, tile, mask=(lines < count) & (places < out_width))


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two bfloat16 tiles whose sum is the float16 `tile`, exactly."""
    wide = tile.to(tl.float32)
    high = wide.to(tl.bfloat16)
    low = tl.where(tl.abs(wide) < float("inf"), wide - high.to(tl.float32), 0.0)
    return high, low.to(tl.bfloat16)


@triton.jit
def add_product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` + `left` @ `right`.T."""
    if left.dtype == tl.float16 and right.dtype == tl.bfloat16:
        left, rest = _halves(left)
        total = tl.dot(rest, tl.trans(right), total)
    if left.dtype == tl.bfloat16 and right.dtype == tl.float16:
        right, rest = _halves(right)
        total = tl.dot(left, tl.trans(rest), total)
    return tl.dot(left, tl.trans(right), total, out_dtype=total.dtype)


_SIDE = ("scales_down", "scales_right", "sharing")


@triton.jit(
    do_not_specialize=[
        *(f"{side}_{name}" for side in "ab" for name in _SIDE),
        *("bias_stride", "m", "k", "down", "across", "split_steps", "first_program"),
    ],
    do_not_specialize_on_alignment=["a_scales", "b_scales", "bias"],
)
def mixed_gemm(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    a_width: tl.tensor,
    a_scales: tl.tensor,
    a_scales_down: tl.tensor,
    a_scales_right: tl.tensor,
    a_sharing: tl.tensor,
    b: tl.tensor,
    b_down: tl.tensor,
    b_width: tl.tensor,
    b_scales: tl.tensor,
    b_scales_down: tl.tensor,
    b_scales_right: tl.tensor,
    b_sharing: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    addend: tl.tensor,
    addend_down: tl.tensor,
    addend_right: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    split_steps: tl.tensor,
    first_program: tl.tensor,
    A_ELEMENT: tl.constexpr,
    A_SCALING: tl.constexpr,
    B_ELEMENT: tl.constexpr,
    B_SCALING: tl.constexpr,
    MULTIPLIED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    """Each side is an `Operand`, whose lines are `width` long and end in zeros past `k`.

    `out` is [splits * m, n]. The first split of K also gets `bias` and `addend`.
    """
    program = first_program + tl.program_id(0)
    split = program // (down * across)
    tile_row, tile_column = tile_of(program % (down * across), down, across)
    rows = tile_row.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile_column.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Lines past the edge repeat the last one, so that only K needs a mask.
    a_lines, b_lines = tl.minimum(rows, m - 1), tl.minimum(columns, n - 1)
    a_starts, b_starts = a + a_lines * a_down, b + b_lines * b_down
    if A_SCALING is not None:
        a_scales += (a_lines.to(tl.int32) // a_sharing).to(tl.int64) * a_scales_down
    if B_SCALING is not None:
        b_scales += (b_lines.to(tl.int32) // b_sharing).to(tl.int64) * b_scales_down

    SUM: tl.constexpr = tl.int32 if MULTIPLIED == "int8" else tl.float32
    total = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), SUM)
    begin = split * split_steps
    # Bytes are too narrow for the compiler's pipeline, so each step loads the next one's scales.
    a_next = load_mx_scales(a_scales, a_scales_right, begin, k, A_SCALING, STEP)
    b_next = load_mx_scales(b_scales, b_scales_right, begin, k, B_SCALING, STEP)
    end = tl.minimum(begin + split_steps, tl.cdiv(k, STEP))
    for step in tl.range(begin, end, num_stages=STAGES):
        a_now, b_now = a_next, b_next
        a_next = load_mx_scales(a_scales, a_scales_right, step + 1, k, A_SCALING, STEP)
        b_next = load_mx_scales(b_scales, b_scales_right, step + 1, k, B_SCALING, STEP)
        x = load_values(
            a_starts, a_width, a_now, step, A_ELEMENT, A_SCALING, MULTIPLIED, ROWS, STEP
        )
        y = load_values(
            b_starts, b_width, b_now, step, B_ELEMENT, B_SCALING, MULTIPLIED, COLUMNS, STEP
        )
        if SWAPPED:
            x, y = y, x
        if A_SCALING == "block" or B_SCALING == "block":
            block = tl.cast(step * STEP // _BLOCK, tl.int64)
            term = add_product(x, y, tl.zeros_like(total))
            if B_SCALING == "block":
                of_columns = tl.load(b_scales + block * b_scales_right)
                term *= of_columns[:, None] if SWAPPED else of_columns[None, :]
            if A_SCALING == "block":
                of_rows = tl.load(a_scales + block * a_scales_right)
                term *= of_rows[None, :] if SWAPPED else of_rows[:, None]
            total += term
        elif MULTIPLIED == "fp8":
            # The tensor cores keep few bits of an FP8 sum, so each step's is added in float32.
            total += tl.dot(x, tl.trans(y), max_num_imprecise_acc=STEP)
        else:
            total = add_product(x, y, total)

    values = (tl.trans(total) if SWAPPED else total).to(tl.float32)
    if B_SCALING == "line":
        values *= tl.load(b_scales)[None, :]
    if A_SCALING == "line":
        values *= tl.load(a_scales)[:, None]
    if bias is not None:
        biases = load_vector(bias, bias_stride, columns, tl.where(split == 0, n, 0))
        values += biases.to(tl.float32)[None, :]
    rows, columns = rows[:, None], columns[None, :]
    inside = (rows < m) & (columns < n)
    if addend is not None:
        addends = addend + rows * addend_down + columns * addend_right
        values += tl.load(addends, mask=inside & (split == 0), other=0.0).to(tl.float32)
    results = out + (split.to(tl.int64) * m + rows) * out_down + columns * out_right
    tl.store(results, values.to(out.dtype.element_ty), mask=inside)
