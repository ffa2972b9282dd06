"""The fused reduction. It sees its input as [rows, terms, columns], and sums over the terms.

A program loads tiles of [ROWS, LANES, COLUMNS, DEPTH]. LANES and DEPTH are both terms: a thread
has DEPTH loads in flight and adds them up itself, and the LANES of different threads meet once,
after the loop. DEPTH comes last because Triton spreads threads over the earlier axes first.

A tensor's `down`, `next` and `right` are its strides to the next row, term and column.
"""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.e4m3fnuz import encode as fnuz_codes
from qgemm._backends.triton.formats.e8m0 import decode as mx_values
from qgemm._backends.triton.formats.e8m0 import store_mx_scales
from qgemm._backends.triton.formats.encode import cast_to_fp8, encode
from qgemm._backends.triton.quantize.scales import magnitude_bits
from qgemm._core.formats import MX_BLOCK
from qgemm._core.problems import LEAST_ACTUAL_SCALE

_BLOCK = tl.constexpr(MX_BLOCK)
_LEAST_ACTUAL_SCALE = tl.constexpr(LEAST_ACTUAL_SCALE)
_INFINITY_BITS = tl.constexpr(0x7F800000)

UNSPECIALISED = (
    *("x_down", "x_next", "x_right", "rows", "terms", "across", "steps", "splits"),
    *("x_mx_down", "x_mx_next", "y_mx_down", "batch_rows", "first_program"),
)


@triton.jit
def first_callback(tile: tl.tensor) -> tl.tensor:
    """`callbacks.py` makes copies of the kernel that call a user's functions in these places."""
    return tile


@triton.jit
def second_callback(tile: tl.tensor, target_dtype: tl.constexpr) -> tl.tensor:
    return tile


@triton.jit
def in_grains(size: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """`size`, in a form that shows the compiler that it is a multiple of GRAIN."""
    return size // GRAIN * GRAIN


@triton.jit
def _load_broadcast(
    tensor: tl.tensor,
    down: tl.tensor,
    next: tl.tensor,
    right: tl.tensor,
    row: tl.tensor,
    term: tl.tensor,
    column: tl.tensor,
    in_rows: tl.tensor,
    in_terms: tl.tensor,
    in_columns: tl.tensor,
    IN_FULL: tl.constexpr,
) -> tl.tensor:
    """A whole tile, or else one that has size 1 along each axis whose stride is None."""
    offsets = tl.zeros_like(row + term + column) if IN_FULL else tl.zeros((1, 1, 1, 1), tl.int64)
    inside = offsets == 0
    if down is not None:
        offsets, inside = offsets + row * down, inside & in_rows
    if next is not None:
        offsets, inside = offsets + term * next, inside & in_terms
    if right is not None:
        offsets, inside = offsets + column * right, inside & in_columns
    return tl.load(tensor + offsets, mask=inside, other=0)


@triton.jit
def _of_batch(
    vector: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor, batch_rows: tl.tensor
) -> tl.tensor:
    """The address of each row's element, or without a `stride`, that of the only one."""
    if stride is not None:
        vector += (tl.minimum(row, rows - 1).to(tl.int32) // batch_rows).to(tl.int64) * stride
    return vector


@triton.jit
def _quantize_mx(
    tile: tl.tensor,
    scales: tl.tensor,
    inside: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    CARRY: tl.constexpr,
    LARGEST_EXPONENT: tl.constexpr,
) -> tl.tensor:
    """Store each block's scale at `scales` [ROWS, BLOCKS], and return `tile` divided by it."""
    blocks = tl.reshape(tile, (ROWS, BLOCKS, _BLOCK))
    amax_bits = tl.max(magnitude_bits(blocks), 2)
    inverse = store_mx_scales(scales, inside, amax_bits, CARRY, LARGEST_EXPONENT)
    return tl.reshape(blocks * inverse[:, :, None], (ROWS, BLOCKS * _BLOCK))


@triton.jit(do_not_specialize=UNSPECIALISED)
def fused_reduce(
    y: tl.tensor,
    y_down: tl.tensor,
    y_right: tl.tensor,
    x: tl.tensor,
    x_down: tl.tensor,
    x_next: tl.tensor,
    x_right: tl.tensor,
    rows: tl.tensor,
    terms: tl.tensor,
    columns: tl.tensor,
    y_columns: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    splits: tl.tensor,
    picks: tl.tensor,
    mask: tl.tensor,
    mask_down: tl.tensor,
    mask_next: tl.tensor,
    mask_right: tl.tensor,
    scale: tl.tensor,
    scale_down: tl.tensor,
    scale_next: tl.tensor,
    scale_right: tl.tensor,
    x_mx: tl.tensor,
    x_mx_down: tl.tensor,
    x_mx_next: tl.tensor,
    x_mx_right: tl.tensor,
    y_mx: tl.tensor,
    y_mx_down: tl.tensor,
    x_scale: tl.tensor,
    x_scale_stride: tl.tensor,
    expected_scale: tl.tensor,
    expected_stride: tl.tensor,
    actual_scale: tl.tensor,
    actual_stride: tl.tensor,
    checksum: tl.tensor,
    checksum_stride: tl.tensor,
    batch_rows: tl.tensor,
    first_program: tl.tensor,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    Y_COLUMNS: tl.constexpr,
    ALONG: tl.constexpr,
    GRAIN: tl.constexpr,
    MASK_IN_FULL: tl.constexpr,
    SCALE_IN_FULL: tl.constexpr,
    SATURATE: tl.constexpr,
    LIMIT: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    LARGEST_EXPONENT: tl.constexpr,
    MX_CARRY: tl.constexpr,
    FNUZ: tl.constexpr,
    DECODER: tl.constexpr,
    CASTS: tl.constexpr,
) -> None:
    """`x` has a unit stride ALONG one axis, whose size and the other strides GRAIN divides.

    A mask or a scale that changes along that axis is loaded IN_FULL, so that it lies in the same
    threads as `x`. Any other mask saves the loads of what it drops.

    With `splits`, a program sums only one split of the terms, and `y` is [splits * rows, columns].
    An FP8 `y` comes as bytes, with its FRACTION_BITS. `actual_scale` comes as its bits.
    A flexpoint tensor that has a stride has an element for each `batch_rows` of the rows.
    """
    x_down = 1 if ALONG == "rows" else in_grains(x_down, GRAIN)
    x_next = 1 if ALONG == "terms" else in_grains(x_next, GRAIN)
    x_right = 1 if ALONG == "columns" else in_grains(x_right, GRAIN)
    if ALONG == "terms":
        terms = in_grains(terms, GRAIN)
    if ALONG == "columns":
        columns = in_grains(columns, GRAIN)

    program = first_program + tl.program_id(0)
    place, band = (program % across).to(tl.int64), program // across
    start = tl.zeros((), tl.int64)
    if splits is not None:
        split, band = (band % splits).to(tl.int64), band // splits
        start = split * steps * (DEPTH * LANES)
        y += split * rows * y_down
    y_row = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = y_row[:, None, None, None]
    column = (place * COLUMNS + tl.arange(0, COLUMNS))[None, None, :, None]
    lane = tl.arange(0, LANES)[None, :, None, None]
    term_in_step = tl.arange(0, DEPTH)[None, None, None, :] * LANES + lane
    in_rows, in_columns = row < rows, column < columns
    if x_scale is not None:
        x_factor = tl.load(_of_batch(x_scale, x_scale_stride, row, rows, batch_rows)).to(tl.float32)

    totals = tl.zeros((ROWS, LANES, COLUMNS), tl.float32)
    for _ in range(steps):
        term = start + term_in_step
        in_terms = term < terms
        kept = in_terms
        if mask is not None:
            flags = _load_broadcast(
                mask, mask_down, mask_next, mask_right,
                row, term, column, in_rows, in_terms, in_columns, MASK_IN_FULL,
            )  # fmt: skip
            if not MASK_IN_FULL:
                kept = kept & (flags != 0)
        if scale is not None:
            weights = _load_broadcast(
                scale, scale_down, scale_next, scale_right,
                row, term, column, in_rows, in_terms, in_columns, SCALE_IN_FULL,
            )  # fmt: skip
        if x_mx is not None:
            block = place * (COLUMNS // _BLOCK) + tl.arange(0, COLUMNS // _BLOCK)
            block = block[None, None, :, None]
            mx_tile = x_mx + row * x_mx_down + term * x_mx_next + block * x_mx_right
            in_blocks = in_rows & kept & (block * _BLOCK < columns)
            exponents = tl.load(mx_tile, mask=in_blocks, other=0)
        if picks is not None:
            term = tl.load(picks + row * terms + term, mask=in_rows & in_terms, other=0)
        x_tile = x + row * x_down + term * x_next + column * x_right
        codes = tl.load(x_tile, mask=in_rows & kept & in_columns, other=0.0)

        # The branch keeps all the loads ahead of the arithmetic. Without one, the assembler saves
        # registers by making each load wait for the one before it. With `<`, it sees through this.
        if start <= terms:
            values = codes if DECODER.value.decode is None else DECODER.value.decode(codes)
            values = values.to(tl.float32)
            if x_mx is not None:
                blocks = tl.reshape(values, (ROWS, LANES, COLUMNS // _BLOCK, _BLOCK, DEPTH))
                blocks *= mx_values(exponents)[:, :, :, None, :]
                values = tl.reshape(blocks, (ROWS, LANES, COLUMNS, DEPTH))
            # What is not kept was loaded as 0, but 0 * inf is a NaN.
            if x_scale is not None:
                values *= tl.where(kept, x_factor, 0.0)
            if scale is not None:
                values *= tl.where(kept, weights.to(tl.float32), 0.0)
            if MASK_IN_FULL:
                values = tl.where(flags != 0, values, 0.0)
            totals += tl.sum(values, 3)
        start += DEPTH * LANES

    tile = tl.sum(totals, 1)
    tile = first_callback(tile).to(tl.float32)
    tl.static_assert(tile.shape[1] == Y_COLUMNS, "postprocess_fn1 must shrink by reduction_n")
    y_row = y_row[:, None]
    y_column = (place * Y_COLUMNS + tl.arange(0, Y_COLUMNS))[None, :]
    inside = (y_row < rows) & (y_column < y_columns)
    tile = tl.where(inside, tile, 0.0)
    if actual_scale is not None:
        amax_bits = tl.max(magnitude_bits(tile), 1)[:, None]
        if actual_stride is None:
            amax_bits = tl.max(amax_bits)
        amax_bits = tl.minimum(amax_bits, _INFINITY_BITS)
        least = tl.div_rn(amax_bits.to(tl.float32, bitcast=True), LIMIT) + _LEAST_ACTUAL_SCALE
        highest = _of_batch(actual_scale, actual_stride, y_row, rows, batch_rows)
        tl.atomic_max(highest, least.to(tl.int32, bitcast=True))
    if checksum is not None:
        bits = tl.sum(tile.to(tl.int32, bitcast=True).to(tl.int64), 1)[:, None]
        if checksum_stride is None:
            bits = tl.sum(bits)
        tl.atomic_add(
            _of_batch(checksum, checksum_stride, y_row, rows, batch_rows), bits.to(tl.int32)
        )
    if expected_scale is not None:
        divisor = tl.load(_of_batch(expected_scale, expected_stride, y_row, rows, batch_rows))
        tile = tl.div_rn(tile, divisor.to(tl.float32))
        if SATURATE:
            tile = tl.where(tile > LIMIT, LIMIT, tl.where(tile < -LIMIT, -LIMIT, tile))
    if y_mx is not None:
        y_block = (place * (Y_COLUMNS // _BLOCK) + tl.arange(0, Y_COLUMNS // _BLOCK))[None, :]
        tile = _quantize_mx(
            tl.where(inside, tile, 0.0),
            y_mx + y_row * y_mx_down + y_block,
            (y_row < rows) & (y_block * _BLOCK < y_columns),
            ROWS,
            Y_COLUMNS // _BLOCK,
            MX_CARRY,
            LARGEST_EXPONENT,
        )
    if FRACTION_BITS == 0:
        result = second_callback(tile, target_dtype=y.dtype.element_ty).to(y.dtype.element_ty)
    elif FNUZ:
        result = fnuz_codes(second_callback(tile, target_dtype=tl.float8e4b8).to(tl.float32))
    else:
        if FRACTION_BITS == 3:
            tile = second_callback(tile, target_dtype=tl.float8e4nv)
        else:
            tile = second_callback(tile, target_dtype=tl.float8e5)
        if CASTS:
            result = cast_to_fp8(tile.to(tl.float32), LIMIT, FRACTION_BITS)
        else:
            result = encode(tile.to(tl.float32), 0.0, -LIMIT, LIMIT, FRACTION_BITS)
    tl.store(y + y_row * y_down + y_column * y_right, result, mask=inside)
