"""The kernel of every grouped product. A program computes some columns of one scheduled tile."""

import triton
import triton.language as tl

from qgemm._backends.protocol import BLOCK
from qgemm._backends.triton.formats.codes import decode
from qgemm._backends.triton.gemm.epilogue import gated
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.schedule import SLOT

_BLOCK = tl.constexpr(BLOCK)


# Only what decides the width of the main loads and stores is specialised.
@triton.jit(
    do_not_specialize=[
        *("slots", "across", "topk", "a_scales_stride", "a_scales_step"),
        *("b_scales_group", "b_scales_stride", "b_scales_step", "bias_group", "bias_stride"),
        "first_program",
    ],
    do_not_specialize_on_alignment=["gather", "scatter", "a_scales", "b_scales", "bias"],
)
def grouped_gemm(
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    a: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_group: tl.tensor,
    b_stride: tl.tensor,
    b_inner: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    across: tl.tensor,
    gather: tl.tensor,
    topk: tl.tensor,
    scatter: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    a_scales_step: tl.tensor,
    b_scales: tl.tensor,
    b_scales_group: tl.tensor,
    b_scales_stride: tl.tensor,
    b_scales_step: tl.tensor,
    bias: tl.tensor,
    bias_group: tl.tensor,
    bias_stride: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    SWAPPED: tl.constexpr,
    SCALING: tl.constexpr,
    DECODING: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A `group` leads to the next group, a `stride` to the next row or channel, and a `step` to
    the next block of K. The tiles of group -1 become zero.

    With an ACTIVATION, `b` has 2n channels. A tile's columns are gate and up channels in turn, so
    that one thread holds both of a pair. SWAPPED sums the transpose: the weights then fill the
    tensor cores' rows, and a few tokens waste nothing. SCALING is one of:

        None          16-bit operands
        channels      once, at the end
        blocks        each step, by one scale of `b`, or one each for gate and up
        split_blocks  each step, channel by channel, since the up channels may lie in two blocks
    """
    slot, place = tile_of(first_program + tl.program_id(0), slots, across)
    entries = table + slot.to(tl.int64) * SLOT
    group, first, end = tl.load(entries), tl.load(entries + 1), tl.load(entries + 2)
    if first >= end:
        return
    real, group = group >= 0, tl.maximum(group, 0).to(tl.int64)

    rows = first + tl.arange(0, ROWS)
    in_rows = rows < end
    a_rows, out_rows = rows.to(tl.int64), rows.to(tl.int64)
    if gather is not None:
        a_rows = (tl.load(gather + a_rows, mask=in_rows, other=0) // topk).to(tl.int64)
    if scatter is not None:
        out_rows = tl.load(scatter + out_rows, mask=in_rows, other=0).to(tl.int64)

    PAIR: tl.constexpr = 1 if ACTIVATION is None else 2
    WIDTH: tl.constexpr = COLUMNS // PAIR
    left = place.to(tl.int64) * WIDTH
    channels = left + tl.arange(0, COLUMNS) // PAIR
    in_columns = channels < n
    is_up = tl.arange(0, COLUMNS) % PAIR == 1
    if ACTIVATION is not None:
        channels += tl.where(is_up, n, 0)

    inner = tl.arange(0, STEP)[None, :]
    a_tile = a + a_rows[:, None] * a_stride + inner
    b_tile = b + group * b_group + channels[:, None] * b_stride + inner.to(tl.int64) * b_inner
    if SCALING is not None:
        a_scales += a_rows * a_scales_stride
        b_scales += group * b_scales_group
    # The epilogue's vectors arrive while the loop runs.
    if SCALING == "channels":
        b_scale = tl.load(b_scales + channels * b_scales_stride, mask=in_columns & real, other=0.0)
        a_scale = tl.load(a_scales, mask=in_rows & real, other=0.0)
    if bias is not None:
        bias += group * bias_group + channels * bias_stride
        addend = tl.load(bias, mask=in_columns & real, other=0.0)

    # The axes that turn a vector over the rows, and one over the columns, into a tile of sums.
    PER_ROW: tl.constexpr = 0 if SWAPPED else 1
    PER_COLUMN: tl.constexpr = 1 - PER_ROW
    SUM: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 and not DECODING else tl.float32
    total = tl.zeros((COLUMNS if SWAPPED else ROWS, ROWS if SWAPPED else COLUMNS), SUM)
    for step in range(tl.where(real, tl.cdiv(k, STEP), 0)):
        in_a, in_b = in_rows[:, None], in_columns[:, None]
        if RAGGED:
            in_k = inner < k - step * STEP
            in_a, in_b = in_a & in_k, in_b & in_k
        tokens = tl.load(a_tile, mask=in_a, other=0.0)
        weights = tl.load(b_tile, mask=in_b, other=0.0)
        a_tile += STEP
        b_tile += tl.full((), STEP, tl.int64) * b_inner
        if DECODING:
            tokens, weights = decode(tokens), decode(weights)
        if SWAPPED:
            lhs, rhs = weights, tl.trans(tokens)
        else:
            lhs, rhs = tokens, tl.trans(weights)

        if SCALING is None or SCALING == "channels":
            total = tl.dot(lhs, rhs, total, out_dtype=SUM)
        else:
            block = tl.cast(step, tl.int64)
            a_scale = tl.load(a_scales + block * a_scales_step, mask=in_rows, other=0.0)
            a_scale, line = tl.expand_dims(a_scale, PER_ROW), b_scales + block * b_scales_step
            if SCALING == "split_blocks":
                blocks = line + channels // _BLOCK * b_scales_stride
                b_scale = tl.load(blocks, mask=in_columns, other=0.0)
                scales = a_scale * tl.expand_dims(b_scale, PER_COLUMN)
            else:
                scales = a_scale * tl.load(line + left // _BLOCK * b_scales_stride)
                if ACTIVATION is not None:
                    up_scales = a_scale * tl.load(line + (left + n) // _BLOCK * b_scales_stride)
                    scales = tl.where(tl.expand_dims(is_up, PER_COLUMN), up_scales, scales)
            total += tl.dot(lhs, rhs) * scales

    values = total.to(tl.float32)
    if SCALING == "channels":
        values = values * tl.expand_dims(b_scale, PER_COLUMN) * tl.expand_dims(a_scale, PER_ROW)
    if bias is not None:
        values += tl.expand_dims(addend.to(tl.float32), PER_COLUMN)
    if SWAPPED:
        values = tl.trans(values)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(values, (ROWS, WIDTH, 2)))
        values = gated(gate, up, ACTIVATION)
    columns = left + tl.arange(0, WIDTH)[None, :]
    out_tile = out + out_rows[:, None] * out_row_stride + columns * out_column_stride
    tl.store(out_tile, values.to(out.dtype.element_ty), mask=in_rows[:, None] & (columns < n))
