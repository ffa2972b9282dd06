"""Dense GEMMs, alone or in a batch. A program computes tiles, over all of K or one split of it."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.sparse import CHUNK_BYTES
from qgemm._backends.triton.gemm.epilogue import VECTOR_STRIDES, VECTORS, epilogue, store_tile
from qgemm._backends.triton.gemm.mainloop import mainloop, paired_mainloop
from qgemm._backends.triton.gemm.operands import padded_width
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.tilings import MAX_SPLITS
from qgemm._backends.triton.runtime.dependent_launch import let_next_start, wait_for_previous

SPLIT_COLUMNS = tl.constexpr(512)  # that one program of `reduce_splits` sums
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_SMALL = [*VECTORS, "out_scale", "a_blocks", "b_blocks", "b_zero_points"]


@triton.jit
def _run_of(
    vector: tl.tensor, stride: tl.tensor, first: tl.tensor, size: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """COUNT elements from the `first`. Past the vector's `size` they repeat its last."""
    places = tl.minimum(tl.arange(0, COUNT), size - 1 - first).to(tl.int64)
    return tl.load(vector + first.to(tl.int64) * stride + places * stride)


# Only what decides the width of the main loads and stores is specialised, and M never is.
@triton.jit(
    do_not_specialize=[
        *("m", "k", "split_steps", "first_program", *VECTOR_STRIDES),
        *("a_blocks_down", "a_blocks_right", "b_blocks_down"),
    ],
    do_not_specialize_on_alignment=_SMALL,
)
def dense_gemm(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    split_steps: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    b: tl.tensor,
    b_down: tl.tensor,
    a_blocks: tl.tensor,
    a_blocks_down: tl.tensor,
    a_blocks_right: tl.tensor,
    b_blocks: tl.tensor,
    b_blocks_down: tl.tensor,
    b_blocks_right: tl.tensor,
    b_zero_points: tl.tensor,
    meta: tl.tensor,
    meta_rows: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    column_sums: tl.tensor,
    column_sums_stride: tl.tensor,
    zero_points: tl.tensor,
    zero_points_stride: tl.tensor,
    row_bias: tl.tensor,
    row_bias_stride: tl.tensor,
    residual: tl.tensor,
    residual_down: tl.tensor,
    residual_right: tl.tensor,
    out_scale: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SWAPPED: tl.constexpr,
    CLAMPED: tl.constexpr,
    RAGGED: tl.constexpr,
    MMA: tl.constexpr,
    PROMOTE: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HEADROOM: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    SLICES: tl.constexpr = 1,
    PACKED: tl.constexpr = False,
    PAIRED: tl.constexpr = False,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """`a` and `b` are as `operands.padded` leaves them, or descriptors, which have no stride.

    With `split_steps`, `out` is [splits * M, N] and gets each split's accumulators as they are.
    """
    program = first_program + tl.program_id(0)
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    split, begin, end = 0, 0, tl.cdiv(k, STEP)
    if split_steps is not None:
        split, program = program // (down * across), program % (down * across)
        begin = split * split_steps
        end = tl.minimum(begin + split_steps, end)
    tile_row, tile_column = tile_of(program, down, across)
    top, left = tile_row * ROWS, tile_column * COLUMNS
    if a_down is None:
        # A descriptor fills rows past the edge several times more slowly than it loads real ones.
        # So the last tile moves up to end at the edge, and stores only the rows that are its own.
        top = tl.maximum(tl.minimum(top, m - ROWS), 0)
    rows, columns = top.to(tl.int64) + tl.arange(0, ROWS), left.to(tl.int64) + tl.arange(0, COLUMNS)
    in_rows, in_columns = (rows < m) & (rows >= tile_row * ROWS), columns < n
    # Past an edge, scales and metadata repeat the last row's and need no mask. So do CLAMPED codes.
    a_rows, b_rows = tl.minimum(rows, m - 1), tl.minimum(columns, n - 1)
    if a_down is not None:
        a += (a_rows if CLAMPED else rows) * a_down
        b += (b_rows if CLAMPED else columns) * b_down

    a_offsets, b_offsets = 0, 0
    FOLDS: tl.constexpr = A.value.decode_scales is not None or B.value.decode_scales is not None
    A_BLOCK: tl.constexpr = A.value.block_k  # Triton 3.2 cannot compare a bare int
    B_ROWS: tl.constexpr = B.value.block_rows
    IN_ONE_BLOCK: tl.constexpr = (A_BLOCK != 0 and not FOLDS) and (
        B_ROWS != 0 and B_ROWS % COLUMNS == 0
    )
    if a_blocks is not None:
        a_offsets = a_rows // A.value.block_rows * a_blocks_down
    if IN_ONE_BLOCK:  # loaded as a vector like A's, so that both are fetched ahead with the codes
        b_offsets = (left // B.value.block_rows).to(tl.int64) * b_blocks_down + tl.zeros_like(rows)
    elif b_blocks is not None:
        b_offsets = b_rows // B.value.block_rows * b_blocks_down
    if meta is not None:
        meta += b_rows * CHUNK_BYTES

    wait_for_previous(tile_row | tile_column, DEPENDENT)
    let_next_start(DEPENDENT)
    # The scales arrive while the loop runs.
    if a_scales is not None:
        a_scales = _run_of(a_scales, a_scales_stride, top, m, ROWS)
    if b_scales is not None:
        b_scales = _run_of(b_scales, b_scales_stride, left, n, COLUMNS)
    if PAIRED:
        tile = paired_mainloop(
            a, top, a_blocks + a_offsets, a_blocks_right,
            b, left, b_blocks + (left // B.value.block_rows).to(tl.int64) * b_blocks_down,
            b_blocks_right, begin, end, k, COLUMNS, SWAPPED, A_BLOCK,
        )  # fmt: skip
    else:
        tile = mainloop(
            a, top if a_down is None else None, None if CLAMPED else in_rows,
            padded_width(k, A.value.packing), a_blocks, a_offsets, a_blocks_right,
            b, left if b_down is None else None, None if CLAMPED else in_columns,
            padded_width(k, B.value.packing), b_blocks, b_offsets, b_blocks_right,
            begin, end, k, ROWS, COLUMNS, STEP, STAGES, SWAPPED, RAGGED, MMA, PROMOTE,
            A, B, IN_ONE_BLOCK, SLICES, b_zero_points,
            meta=meta, meta_rows=meta_rows, PACKED=PACKED,
        )  # fmt: skip
    if split_steps is not None:
        rows += split * m
    else:
        tile = epilogue(
            tile, rows, columns, in_rows, in_columns,
            a_scales, None, b_scales, None, bias, bias_stride,
            column_sums, column_sums_stride, zero_points, zero_points_stride,
            row_bias, row_bias_stride, residual, residual_down, residual_right,
            ACTIVATION=ACTIVATION, HEADROOM=HEADROOM, INTEGERS=out.dtype.element_ty == tl.int32,
        )  # fmt: skip
    store_tile(
        tile, rows, columns, in_rows, in_columns, out, out_down, out_right, out_scale, FRACTION_BITS
    )


@triton.jit(
    do_not_specialize=["m", "across", "splits", "first_program", *VECTOR_STRIDES],
    do_not_specialize_on_alignment=[*VECTORS, "out_scale"],
)
def reduce_splits(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    totals: tl.tensor,
    splits: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    column_sums: tl.tensor,
    column_sums_stride: tl.tensor,
    zero_points: tl.tensor,
    zero_points_stride: tl.tensor,
    row_bias: tl.tensor,
    row_bias_stride: tl.tensor,
    residual: tl.tensor,
    residual_down: tl.tensor,
    residual_right: tl.tensor,
    out_scale: tl.tensor,
    first_program: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEADROOM: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    DEPENDENT: tl.constexpr = False,
) -> None:
    """Adds the splits' accumulators in order, then runs the epilogue."""
    program = first_program + tl.program_id(0)
    rows = (program // across).to(tl.int64) + tl.arange(0, 1)
    columns = (program % across) * SPLIT_COLUMNS + tl.arange(0, SPLIT_COLUMNS).to(tl.int64)
    in_rows, in_columns = tl.full((1,), True, tl.int1), columns < n
    wait_for_previous(program % across, DEPENDENT)
    let_next_start(DEPENDENT)
    if a_scales is not None:  # these loads overlap the others too
        a_scales = tl.load(a_scales + rows * a_scales_stride)
    if b_scales is not None:
        b_scales = tl.load(b_scales + columns * b_scales_stride, mask=in_columns, other=0)
    total = tl.zeros((1, SPLIT_COLUMNS), totals.dtype.element_ty)
    for split in tl.static_range(_MAX_SPLITS):  # unrolled, so that the loads overlap
        addresses = totals + (rows[:, None] + m * split) * n + columns[None, :]
        total += tl.load(addresses, mask=in_columns[None, :] & (splits > split), other=0)
    tile = epilogue(
        total, rows, columns, in_rows, in_columns,
        a_scales, None, b_scales, None, bias, bias_stride,
        column_sums, column_sums_stride, zero_points, zero_points_stride,
        row_bias, row_bias_stride, residual, residual_down, residual_right,
        ACTIVATION=ACTIVATION, HEADROOM=HEADROOM, INTEGERS=out.dtype.element_ty == tl.int32,
    )  # fmt: skip
    store_tile(
        tile, rows, columns, in_rows, in_columns, out, out_down, out_right, out_scale, FRACTION_BITS
    )


@triton.jit(
    do_not_specialize=[
        *("m", "lanes", "counts_stride", "first_program", *VECTOR_STRIDES),
        *(f"{name}_next" for name in (*VECTORS, "a_blocks", "b_blocks")),
        *("a_blocks_down", "a_blocks_right", "b_blocks_down"),
    ],
    do_not_specialize_on_alignment=[*_SMALL, "counts"],
)
def batched_gemm(
    out: tl.tensor,
    out_next: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    lanes: tl.tensor,
    counts: tl.tensor,
    counts_stride: tl.tensor,
    a: tl.tensor,
    a_next: tl.tensor,
    a_down: tl.tensor,
    b: tl.tensor,
    b_next: tl.tensor,
    b_down: tl.tensor,
    b_right: tl.tensor,
    b_width: tl.tensor,
    a_blocks: tl.tensor,
    a_blocks_next: tl.tensor,
    a_blocks_down: tl.tensor,
    a_blocks_right: tl.tensor,
    b_blocks: tl.tensor,
    b_blocks_next: tl.tensor,
    b_blocks_down: tl.tensor,
    b_blocks_right: tl.tensor,
    b_zero_points: tl.tensor,
    a_scales: tl.tensor,
    a_scales_next: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_next: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_next: tl.tensor,
    bias_stride: tl.tensor,
    column_sums: tl.tensor,
    column_sums_next: tl.tensor,
    column_sums_stride: tl.tensor,
    zero_points: tl.tensor,
    zero_points_next: tl.tensor,
    zero_points_stride: tl.tensor,
    row_bias: tl.tensor,
    row_bias_next: tl.tensor,
    row_bias_stride: tl.tensor,
    residual: tl.tensor,
    residual_next: tl.tensor,
    residual_down: tl.tensor,
    residual_right: tl.tensor,
    out_scale: tl.tensor,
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
    ACTIVATION: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    SLICES: tl.constexpr = 1,
) -> None:
    """A stack's `next` is its stride to the next matrix, which has `counts` rows if they are given.

    So many `lanes` of programs take turns at the tiles down some columns of a matrix, so the rows
    past a count need no programs. Without `counts`, each tile has a lane.
    """
    program, across = first_program + tl.program_id(0), tl.cdiv(n, COLUMNS)
    matrix = (program // (lanes * across)).to(tl.int64)
    lane, place = tile_of(program % (lanes * across), lanes, across)
    if counts is not None:
        m = tl.minimum(tl.maximum(tl.load(counts + matrix * counts_stride), 0), m).to(tl.int32)

    out, a, b = out + matrix * out_next, a + matrix * a_next, b + matrix * b_next
    if a_scales is not None:
        a_scales += matrix * a_scales_next
    if b_scales is not None:
        b_scales += matrix * b_scales_next
    if bias is not None:
        bias += matrix * bias_next
    if column_sums is not None:
        column_sums += matrix * column_sums_next
    if zero_points is not None:
        zero_points += matrix * zero_points_next
    if row_bias is not None:
        row_bias += matrix * row_bias_next
    if residual is not None:
        residual += matrix * residual_next

    left = place.to(tl.int64) * COLUMNS
    columns = left + tl.arange(0, COLUMNS)
    in_columns, b_rows = columns < n, tl.minimum(columns, n - 1)
    b_offsets = 0
    if b_blocks is not None:
        b_offsets = (left if IN_ONE_BLOCK else b_rows) // B.value.block_rows * b_blocks_down
        b_offsets += matrix * b_blocks_next
    for turn in range(1 if counts is None else tl.cdiv(tl.cdiv(m, ROWS) - lane, lanes)):
        rows = (lane + turn * lanes).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        in_rows, a_rows = rows < m, tl.minimum(rows, m - 1)
        a_offsets = 0
        if a_blocks is not None:
            a_offsets = matrix * a_blocks_next + a_rows * a_blocks_down
        tile = mainloop(
            a + (a_rows if CLAMPED else rows) * a_down, None, None if CLAMPED else in_rows,
            k, a_blocks, a_offsets, a_blocks_right,
            b + (b_rows if CLAMPED else columns) * b_down, None, None if CLAMPED else in_columns,
            b_width, b_blocks, b_offsets, b_blocks_right,
            0, tl.cdiv(k, STEP), k, ROWS, COLUMNS, STEP, None, SWAPPED, RAGGED, MMA, PROMOTE,
            A, B, IN_ONE_BLOCK, SLICES, b_zero_points, b_right,
        )  # fmt: skip
        tile = epilogue(
            tile, rows, columns, in_rows, in_columns,
            a_scales, a_scales_stride, b_scales, b_scales_stride, bias, bias_stride,
            column_sums, column_sums_stride, zero_points, zero_points_stride,
            row_bias, row_bias_stride, residual, residual_down, residual_right,
            ACTIVATION=ACTIVATION, HEADROOM=A.value.headroom * B.value.headroom,
            INTEGERS=out.dtype.element_ty == tl.int32,
        )  # fmt: skip
        store_tile(
            tile, rows, columns, in_rows, in_columns,
            out, out_down, out_right, out_scale, FRACTION_BITS,
        )  # fmt: skip
