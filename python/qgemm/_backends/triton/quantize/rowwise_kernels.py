"""Quantizers of one matrix. A program takes ROWS rows, COLUMNS at a time.

A matrix's `down` and `right` are its strides to the next row and the next column.
"""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.encode import encode
from qgemm._backends.triton.quantize.scales import asymmetric_scale, magnitude_bits, symmetric_scale


@triton.jit
def _place(program: tl.tensor, across: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A program's rows, as a column, and its place among those side by side."""
    rows = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], (program % across).to(tl.int64)


@triton.jit
def _load(addresses: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(addresses, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["m", "across", "first_program"])
def tensor_amax(
    x: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    amax_bits: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Raise `amax_bits` to those of the largest magnitude. The programs' order cannot change it.

    Rows go from last to first, so the pass that follows starts on what is still in L2.
    """
    rows, place = _place(first_program + tl.program_id(0), across, ROWS)
    columns = place * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = _load(x + (m - 1 - rows) * x_down + columns * x_right, (rows < m) & (columns < k))
    tl.atomic_max(amax_bits, tl.max(magnitude_bits(values)))


@triton.jit(do_not_specialize=["scale", "first_program"])
def tensor_scale(
    amax_bits: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    least_amax: tl.tensor,
    least_scale: tl.tensor,
    first_program: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    amax = tl.load(amax_bits).to(tl.float32, bitcast=True)
    tl.store(scale, symmetric_scale(amax, None, highest, least_amax, least_scale, POWER_OF_TWO))


@triton.jit(
    do_not_specialize=[
        *("m", "across", "scales", "scales_down", "scales_right", "block_rows", "block_columns"),
        "first_program",
    ],
    do_not_specialize_on_alignment=["zero_point"],
)
def static_codes(
    x: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    codes_right: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    across: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    zero_point: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    first_program: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    TILED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, place = _place(first_program + tl.program_id(0), across, ROWS)
    columns = place * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < m) & (columns < k)
    if TILED:
        blocks = rows // block_rows * scales_down + columns // block_columns * scales_right
        scale = tl.load(scales + blocks, mask=inside, other=1.0)
    else:
        scale = tl.load(scales)
    shift = 0.0 if zero_point is None else tl.load(zero_point).to(tl.float32)
    values = _load(x + rows * x_down + columns * x_right, inside)
    addresses = codes + rows * codes_down + columns * codes_right
    _store(addresses, inside, values, scale, shift, lowest, highest, FRACTION_BITS, True)


@triton.jit
def _store(
    codes: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    BY_RECIPROCAL: tl.constexpr,
    TRUNCATES: tl.constexpr = False,
) -> None:
    """Bytes get `encode`'s exact codes. A float type gets the device's own, faster cast."""
    scaled = values * tl.div_rn(1.0, scale) if BY_RECIPROCAL else tl.div_rn(values, scale)
    if TRUNCATES:
        scaled = tl.where(scaled < 0, tl.ceil(scaled), tl.floor(scaled))
    if codes.dtype.element_ty == tl.int8:
        scaled = encode(scaled, zero_point, lowest, highest, FRACTION_BITS)
    tl.store(codes, scaled.to(codes.dtype.element_ty), mask=inside)


@triton.jit
def quantize_rows(
    program: tl.tensor,
    across: tl.tensor,
    x: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    codes_right: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    least_amax: tl.tensor,
    least_scale: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_RECIPROCAL: tl.constexpr = False,
    ROWS_SHARE: tl.constexpr = False,
    SPAN_ZERO: tl.constexpr = False,
    scale_ub: tl.tensor = None,
    zero_points: tl.tensor = None,
    zero_points_down: tl.tensor = None,
    zero_points_right: tl.tensor = None,
    TRUNCATES: tl.constexpr = False,
) -> None:
    """Scale and encode a block of `width` columns. Each row has a scale, unless ROWS_SHARE one.

    The first COLUMNS stay in registers. The rest are read twice: for their range, then their codes.
    """
    rows, block = _place(program, across, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    length = tl.minimum(width, k - block * width).to(tl.int32)
    x += rows * x_down + (block * width + columns) * x_right
    codes += rows * codes_down + (block * width + columns) * codes_right
    in_rows = rows < m
    in_head = in_rows & (columns < length)
    head = _load(x, in_head)
    bits = magnitude_bits(head)
    lows, highs = tl.where(in_head, head, float("inf")), tl.where(in_head, head, float("-inf"))
    for skip in range(COLUMNS, length, COLUMNS):
        inside = in_rows & (columns < length - skip)
        values = _load(x + tl.cast(skip, tl.int64) * x_right, inside)
        bits = tl.maximum(bits, magnitude_bits(values))
        if zero_points is not None:
            lows = tl.where(inside, tl.minimum(lows, values), lows)
            highs = tl.where(inside, tl.maximum(highs, values), highs)

    amax = tl.max(bits, 1, keep_dims=True)
    scale_rows, writes = rows, in_rows
    if ROWS_SHARE:
        amax = tl.max(amax, 0, keep_dims=True).broadcast_to(ROWS, 1)
        scale_rows, writes = rows // ROWS, tl.arange(0, ROWS)[:, None] == 0
    amax = amax.to(tl.float32, bitcast=True)
    if zero_points is None:
        scale = symmetric_scale(amax, scale_ub, highest, least_amax, least_scale, POWER_OF_TWO)
        shift = 0.0
    else:
        low, high = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
        scale, shift = asymmetric_scale(amax, low, high, least_scale, SPAN_ZERO)
        zero_points += rows * zero_points_down + block * zero_points_right
        tl.store(zero_points, shift.to(tl.int32), mask=writes)
        head = _load(x, in_head)  # three statistics leave no registers to keep it in
    tl.store(scales + scale_rows * scales_down + block * scales_right, scale, mask=writes)

    _store(
        codes, in_head, head, scale, shift, lowest, highest, FRACTION_BITS, BY_RECIPROCAL, TRUNCATES
    )
    for skip in range(COLUMNS, length, COLUMNS):
        inside = in_rows & (columns < length - skip)
        values = _load(x + tl.cast(skip, tl.int64) * x_right, inside)
        rest = codes + tl.cast(skip, tl.int64) * codes_right
        _store(
            rest,
            inside,
            values,
            scale,
            shift,
            lowest,
            highest,
            FRACTION_BITS,
            BY_RECIPROCAL,
            TRUNCATES,
        )


@triton.jit(
    do_not_specialize=[
        *("m", "across", "scales", "scales_down", "scales_right"),
        *("zero_points_down", "zero_points_right", "first_program"),
    ],
    do_not_specialize_on_alignment=["zero_points", "scale_ub"],
)
def dynamic_codes(
    x: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    codes_right: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    across: tl.tensor,
    zero_points: tl.tensor,
    zero_points_down: tl.tensor,
    zero_points_right: tl.tensor,
    width: tl.tensor,
    scale_ub: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    least_amax: tl.tensor,
    least_scale: tl.tensor,
    first_program: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    SPAN_ZERO: tl.constexpr,
    ROWS_SHARE: tl.constexpr,
    TRUNCATES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    quantize_rows(
        first_program + tl.program_id(0), across, x, x_down, x_right, m, k, width,
        codes, codes_down, codes_right, scales, scales_down, scales_right,
        lowest, highest, least_amax, least_scale, FRACTION_BITS, POWER_OF_TWO, ROWS, COLUMNS,
        False, ROWS_SHARE, SPAN_ZERO, scale_ub, zero_points, zero_points_down, zero_points_right,
        TRUNCATES,
    )  # fmt: skip
