"""The kernel that quantizes a tile along its rows, its columns or both."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.e8m0 import store_mx_scales
from qgemm._backends.triton.formats.encode import cast_to_fp8, divide, e2m1_codes, encode, fp8_codes
from qgemm._backends.triton.formats.hifloat8 import hifloat8_codes
from qgemm._backends.triton.gemm.schedule import read_slot
from qgemm._backends.triton.quantize.dual_gate import gate_tile
from qgemm._backends.triton.quantize.scales import magnitude_bits
from qgemm._core.formats import MX_BLOCK
from qgemm._core.groups import HADAMARD, HADAMARD_SIGNS

_MX_BLOCK = tl.constexpr(MX_BLOCK)
_MIXED, _SIGNS = tl.constexpr(HADAMARD), tl.constexpr(HADAMARD_SIGNS)
UNSPECIALISED = ["m", "down", "across", "last_group", "first_program"]


@triton.jit
def load_tile(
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
    program: tl.tensor,
    GATE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile of the stack `x` of [m, k], or of the one matrix whose token blocks are in `table`.

    Then its matrix, its group (or its matrix again), its first row and column, and the row before
    which it stops. The last group's tiles also cover the rows in no group, as zeros.

    The matrix may be the rows that `picks` names, or the values of a GATE of so many `units`. Last
    comes a gate's share of its weights' gradient.
    """
    band, left = program // across, program % across * COLUMNS
    matrix = (band // down).to(tl.int64)
    if table is None:
        group, top, stop, end = matrix, band % down * ROWS, m, m
    else:
        group, top, end = read_slot(table, band)
        group, stop = group.to(tl.int64), tl.where(group == last_group, m, end)
    rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    in_rows, rows = rows < end, rows.to(tl.int64)
    picked = rows if picks is None else tl.load(picks + rows, mask=in_rows, other=0)
    starts, dots = x + matrix * x_next + picked * x_down, 0.0
    if GATE is None:
        tile = tl.load(
            starts + columns.to(tl.int64) * x_right, mask=in_rows & (columns < k), other=0.0
        )
    else:
        tile, dots = gate_tile(
            starts,
            x_right,
            rows,
            in_rows,
            left,
            weights,
            grad,
            units,
            GATE,
            INTERLEAVED,
            PTX,
            COLUMNS,
        )
    return tile, matrix, group, top, left, stop, dots


@triton.jit
def _places(
    top: tl.tensor,
    left: tl.tensor,
    stop: tl.tensor,
    length: tl.tensor,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's offsets in a matrix whose rows have `length`, and which of them are inside."""
    row, place = top + tl.arange(0, HEIGHT)[:, None], left + tl.arange(0, LENGTH)[None, :]
    return row.to(tl.int64) * length + place, (row < stop) & (place < length)


@triton.jit
def _scaled_codes(
    tile: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    CASTS: tl.constexpr,
) -> tl.tensor:
    """`scale` is the tile's own, so no quotient rounds past `highest`."""
    scaled = divide(tile, scale, CASTS)
    if CASTS and FRACTION_BITS > 0:
        codes = cast_to_fp8(scaled, None, FRACTION_BITS)
    else:
        codes = encode(scaled, 0.0, -highest, highest, FRACTION_BITS)
    return codes


@triton.jit
def _scale_of(
    amax_bits: tl.tensor, highest: tl.tensor, least_scale: tl.tensor, CASTS: tl.constexpr
) -> tl.tensor:
    """`symmetric_scale`, without the branches of a division: each thread has several rows."""
    amax = amax_bits.to(tl.float32, bitcast=True)
    # A tiny quotient would underflow in `divide`'s correction, so it is taken 2^64 times as large.
    tiny = amax < 1.0
    scale = divide(amax * tl.where(tiny, 2.0**64, 1.0), tl.cast(highest, tl.float32), CASTS)
    scale *= tl.where(tiny, 2.0**-64, 1.0)
    return tl.where(amax < float("inf"), tl.maximum(scale, least_scale), amax)


@triton.jit
def _held_as(tile: tl.tensor, addresses: tl.tensor, never: tl.tensor) -> tl.tensor:
    """`tile`, dealt to the threads as a load of the bytes at `addresses` would be.

    A transpose alone moves nothing, which leaves each column's values spread over every warp.
    Triton takes its layouts from loads, and learns only afterwards that this one has no effect.
    """
    anchor = tl.load(addresses, mask=never, other=0)
    return tl.where(anchor.to(tl.int32) < 256, tile, tl.zeros_like(tile))


@triton.jit
def _hadamard(tile: tl.tensor, HEIGHT: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """Each 16 along the last axis, times the signs and then Sylvester's matrix over 4."""
    RUNS: tl.constexpr = HEIGHT * LENGTH // _MIXED
    bit = ((tl.arange(0, _MIXED) + 127) << 23).to(tl.float32, bitcast=True).to(tl.int32)
    runs = tl.reshape(tile, (RUNS, _MIXED)) * tl.where((bit & _SIGNS) != 0, -0.25, 0.25)[None, :]
    for _ in tl.static_range(4):
        even, odd = tl.split(tl.reshape(runs, (RUNS, _MIXED // 2, 2)))
        runs = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (RUNS, _MIXED))
    return tl.reshape(runs, (HEIGHT, LENGTH))


@triton.jit
def _row_bytes(
    tile: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    stop: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    carry: tl.tensor,
    KIND: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    LARGEST_EXPONENT: tl.constexpr,
    CASTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """Store the scales along the last axis of `tile`, and return its codes' bytes.

    A "square" comes with its `scale`, and a "tensor" as codes.
    """
    row = top + tl.arange(0, HEIGHT)
    if KIND == "mx":
        BLOCKS: tl.constexpr = LENGTH // _MX_BLOCK
        count = tl.cdiv(length, _MX_BLOCK)
        at, within = _places(top, left // _MX_BLOCK, stop, count, HEIGHT, BLOCKS)
        blocks = tl.reshape(tile, (HEIGHT, BLOCKS, _MX_BLOCK))
        amax_bits = tl.max(magnitude_bits(blocks), 2)
        scales += matrix * height * count
        inverse = store_mx_scales(scales + at, within, amax_bits, carry, LARGEST_EXPONENT)
        inverse = inverse[:, :, None]
        if FRACTION_BITS == 1:
            blocks = e2m1_codes(blocks, inverse)
        elif CASTS:
            blocks = cast_to_fp8(blocks * inverse, highest, FRACTION_BITS)
        else:
            blocks = fp8_codes(blocks, inverse, highest, FRACTION_BITS, LEAST_EXPONENT)
        tile = tl.reshape(blocks, (HEIGHT, LENGTH))
    elif KIND == "block":
        own = _scale_of(tl.max(magnitude_bits(tile), 1), highest, least_scale, CASTS)
        count, block = tl.cast(tl.cdiv(length, LENGTH), tl.int64), left // LENGTH
        at = block.to(tl.int64) * height + row if BY_BLOCK else row * count + block
        tl.store(scales + matrix * count * height + at, own, mask=row < stop)
        tile = _scaled_codes(tile, own[:, None], highest, FRACTION_BITS, CASTS)
    elif KIND == "row":
        own = tl.load(scales + matrix * height + row, mask=row < stop, other=1.0)
        tile = _scaled_codes(tile, own[:, None], highest, FRACTION_BITS, CASTS)
    elif KIND == "square":
        band = matrix * tl.cdiv(height, HEIGHT) + top // HEIGHT
        tl.store(scales + band * tl.cdiv(length, LENGTH) + left // LENGTH, scale)
        # Each way casts for itself. The ptxas of Triton 3.6 garbles a cast to FP8 whose result is
        # both stored whole and taken apart.
        tile = _scaled_codes(tile, scale, highest, FRACTION_BITS, CASTS)
    if FRACTION_BITS == 1:
        first, second = tl.split(tl.reshape(tile, (HEIGHT, LENGTH // 2, 2)))
        has_second = left + 2 * tl.arange(0, LENGTH // 2)[None, :] + 1 < length
        tile = (first + second * tl.where(has_second, 16, 0)).to(tl.int8)
    return tile


@triton.jit(do_not_specialize=[*UNSPECIALISED, "carry"])
def dual_codes(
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
    weights_grad: tl.tensor,
    kept: tl.tensor,
    row_codes: tl.tensor,
    row_bytes: tl.tensor,
    row_scales: tl.tensor,
    column_codes: tl.tensor,
    column_bytes: tl.tensor,
    column_scales: tl.tensor,
    code_table: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    carry: tl.tensor,
    first_program: tl.tensor,
    GATE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PTX: tl.constexpr,
    KIND: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    LARGEST_EXPONENT: tl.constexpr,
    HADAMARD: tl.constexpr,
    CASTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Either pair of outputs may be None. The KIND of scale is:

    mx      a byte for each 32 of a row
    block   a float for each row of the tile, stored a row at a time or BY_BLOCK
    square  a float for the tile
    row     a float for each row, or each column of a group, which is already written
    tensor  HiFloat8's one float, which is already written

    `weights_grad` is [across, m], for the caller to sum.
    """
    program = first_program + tl.program_id(0)
    loaded, matrix, group, top, left, stop, dots = load_tile(
        x, x_next, x_down, x_right, m, k, down, across, table, last_group,
        picks, weights, grad, units, program, GATE, INTERLEAVED, PTX, ROWS, COLUMNS,
    )  # fmt: skip
    if weights_grad is not None:
        row = top + tl.arange(0, ROWS)[:, None]
        tl.store(weights_grad + (left // COLUMNS).to(tl.int64) * m + row, dots, mask=row < stop)
    if kept is not None:
        places, within = _places(top, left, stop, k, ROWS, COLUMNS)
        tl.store(kept + places, loaded, mask=within)
    tile, scale = loaded.to(tl.float32), 1.0
    if KIND == "square":
        scale = _scale_of(tl.max(magnitude_bits(tile)), highest, least_scale, CASTS)
    elif KIND == "tensor":
        scale = tl.load(column_scales if row_scales is None else row_scales)
        tile = hifloat8_codes(divide(tile, scale, CASTS), code_table)

    PACKED: tl.constexpr = 2 if FRACTION_BITS == 1 else 1
    if row_codes is not None:
        codes = _row_bytes(
            tile, scale, row_scales, matrix, top, left, stop, m, k, highest, least_scale, carry,
            KIND, BY_BLOCK, FRACTION_BITS, LEAST_EXPONENT, LARGEST_EXPONENT, CASTS, ROWS, COLUMNS,
        )  # fmt: skip
        at, inside = _places(top, left // PACKED, stop, row_bytes, ROWS, COLUMNS // PACKED)
        tl.store(row_codes + matrix * m * row_bytes + at, codes, mask=inside)
    if column_codes is not None:
        place, length = program // across % down * ROWS, m if table is None else down * ROWS
        if KIND == "tensor":
            columns = tl.trans(tile)
        else:
            like, _ = _places(left, place, k, column_bytes, COLUMNS, ROWS)
            columns = _held_as(tl.trans(loaded), column_codes + like, program < 0).to(tl.float32)
        if HADAMARD:
            columns = _hadamard(columns, COLUMNS, ROWS)
        codes = _row_bytes(
            columns, scale, column_scales, group if KIND == "row" else matrix, left, place, k, k,
            length, highest, least_scale, carry,
            KIND, BY_BLOCK, FRACTION_BITS, LEAST_EXPONENT, LARGEST_EXPONENT, CASTS, COLUMNS, ROWS,
        )  # fmt: skip
        at, inside = _places(left, place // PACKED, k, column_bytes, COLUMNS, ROWS // PACKED)
        tl.store(column_codes + matrix * k * column_bytes + at, codes, mask=inside)
