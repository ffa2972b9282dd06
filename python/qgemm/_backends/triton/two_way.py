"""Quantizers that load a tile once, and write it along its rows, its columns or both."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.encodings import MX_BLOCK, MX_ELEMENTS, Coded
from qgemm._backends.protocol import BLOCK, Tile, ceil_div
from qgemm._backends.rule import ScaleRule
from qgemm._backends.triton import traits
from qgemm._backends.triton.codes import cast_to_fp8, encode
from qgemm._backends.triton.hifloat8 import hifloat8_codes
from qgemm._backends.triton.launch import launch
from qgemm._backends.triton.mx import element_codes, store_mx_scales
from qgemm._backends.triton.quantizers import find_tensor_scale, quantize_tiles
from qgemm._backends.triton.scales import magnitude_bits, symmetric_scale
from qgemm._backends.triton.sum_kernel import in_grains

_MX_BLOCK = tl.constexpr(MX_BLOCK)
# Rows, columns and warps. Each thread has 32 values.
_ALONG_ROWS, _BOTH_WAYS, _WHOLE_BLOCK = (16, 256, 4), (32, 128, 4), (BLOCK, BLOCK, 16)


def quantize_mx(x: Tensor, rows: Coded, columns: Coded | None, round_up: bool) -> None:
    element = MX_ELEMENTS[rows.codes.dtype]
    _launch(
        *(x, rows, columns, "mx", element.largest),
        carry=element.carry(round_up),
        FRACTION_BITS=element.fraction_bits,
        LEAST_EXPONENT=element.least_exponent,
        LARGEST_EXPONENT=element.largest_exponent,
    )


def quantize_hifloat8(x: Tensor, rows: Coded, columns: Coded | None, rule: ScaleRule) -> None:
    in_order = x.mT if x.stride(1) == 1 else x
    find_tensor_scale(rows.scales, in_order.flatten(0, 1), rule)
    if columns is not None:
        columns.scales.copy_(rows.scales)
    _launch(x, rows, columns, "hifloat8", rule.highest)


def quantize_blocks(x: Tensor, rows: Coded, columns: Coded, tile: Tile, rule: ScaleRule) -> None:
    if traits.of(x.device).largest_tile >= BLOCK * BLOCK:
        kind = "square" if tile[0] > 1 else "block"
        _launch(x, rows, columns, kind, rule.highest, rule.least_scale)
        return
    for stack, coded in ((x, rows), (x.mT, columns)):
        for matrix, codes, scales in zip(stack, *coded, strict=True):
            quantize_tiles(codes, scales, matrix, tile, rule, None, None)


def _launch(
    x: Tensor,
    rows: Coded | None,
    columns: Coded | None,
    kind: str,
    highest: float,
    least_scale: float = 0.0,
    carry: int = 0,
    **element: int,
) -> None:
    if x.stride(2) != 1 and x.stride(1) == 1:
        x, rows, columns = x.mT, columns, rows
    height, width, warps = _ALONG_ROWS if columns is None else _BOTH_WAYS
    if kind in ("block", "square"):
        height, width, warps = _WHOLE_BLOCK
    (count, m, k), device = x.shape, traits.of(x.device)
    row_bytes = 0 if rows is None else rows.codes.shape[2]
    down, across = ceil_div(m, height), ceil_div(k, width)
    launch(
        two_way_codes,
        count * down * across,
        *(x, x.stride(0) if count > 1 else 0, *x.stride()[1:], m, k, row_bytes, down, across),
        *(*_outputs(rows), *_outputs(columns), highest, least_scale, carry),
        KIND=kind,
        CASTS=device.fp8 and device.fp8_casts,
        ROWS=height,
        COLUMNS=width,
        num_warps=warps,
        **{"FRACTION_BITS": 3, "LEAST_EXPONENT": 0, "LARGEST_EXPONENT": 0} | element,
    )


def _outputs(coded: Coded | None) -> tuple[Any, Any]:
    return (None, None) if coded is None else (coded.codes.view(torch.int8), coded.scales)


@triton.jit
def _places(
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    LINES: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's offsets in a contiguous stack of [lines, length], and which of them are inside."""
    line, place = top + tl.arange(0, LINES)[:, None], left + tl.arange(0, LENGTH)[None, :]
    offsets = matrix * lines * length + line.to(tl.int64) * length + place
    return offsets, (line < lines) & (place < length)


@triton.jit
def _block_codes(
    tile: tl.tensor,
    peak: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    CASTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    amax = peak.to(tl.float32, bitcast=True)
    scale = symmetric_scale(amax, None, highest, 0.0, least_scale, False)
    scaled = tl.div_rn(tile, scale)
    codes = cast_to_fp8(scaled, highest, 3) if CASTS else encode(scaled, 0.0, -highest, highest, 3)
    return codes, scale


@triton.jit
def _line_bytes(
    tile: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    carry: tl.tensor,
    KIND: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    LARGEST_EXPONENT: tl.constexpr,
    CASTS: tl.constexpr,
    LINES: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """Store the scales along the last axis of `tile`, and return its codes' bytes.

    A tile that has one `scale` holds codes already.
    """
    if KIND == "mx":
        BLOCKS: tl.constexpr = LENGTH // _MX_BLOCK
        count = tl.cdiv(length, _MX_BLOCK)
        at, within = _places(matrix, top, left // _MX_BLOCK, lines, count, LINES, BLOCKS)
        blocks = tl.reshape(tile, (LINES, BLOCKS, _MX_BLOCK))
        peak = tl.max(magnitude_bits(blocks), 2)
        inverse = store_mx_scales(scales + at, within, peak, carry, LARGEST_EXPONENT)
        inverse = inverse[:, :, None]
        if CASTS and FRACTION_BITS > 1:
            blocks = cast_to_fp8(blocks * inverse, highest, FRACTION_BITS)
        else:
            blocks = element_codes(blocks, inverse, highest, FRACTION_BITS, LEAST_EXPONENT)
        tile = tl.reshape(blocks, (LINES, LENGTH))
    elif KIND == "block":
        at, within = _places(matrix, top, left // LENGTH, lines, tl.cdiv(length, LENGTH), LINES, 1)
        peak = tl.max(magnitude_bits(tile), 1, keep_dims=True)
        tile, line_scales = _block_codes(tile, peak, highest, least_scale, CASTS)
        tl.store(scales + at, line_scales, mask=within)
    elif KIND == "square":
        band = matrix * tl.cdiv(lines, LINES) + top // LINES
        tl.store(scales + band * tl.cdiv(length, LENGTH) + left // LENGTH, scale)
    if FRACTION_BITS == 1:
        first, second = tl.split(tl.reshape(tile, (LINES, LENGTH // 2, 2)))
        has_second = left + 2 * tl.arange(0, LENGTH // 2)[None, :] + 1 < length
        tile = first | tl.where(has_second, second << 4, 0).to(tl.int8)
    return tile


@triton.jit(do_not_specialize=["m", "down", "across", "carry", "first_program"])
def two_way_codes(
    x: tl.tensor,
    x_next: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    row_bytes: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    row_codes: tl.tensor,
    row_scales: tl.tensor,
    column_codes: tl.tensor,
    column_scales: tl.tensor,
    highest: tl.tensor,
    least_scale: tl.tensor,
    carry: tl.tensor,
    first_program: tl.tensor,
    KIND: tl.constexpr,
    FRACTION_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
    LARGEST_EXPONENT: tl.constexpr,
    CASTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`x` is a stack of [m, k]. Either pair of outputs may be None. The KIND of scale is:

    mx        a byte for each 32 of a line
    block     a float for each line of the tile
    square    a float for the tile
    hifloat8  a float for the tensor, which is already written
    """
    program = first_program + tl.program_id(0)
    band, left = program // across, program % across * COLUMNS
    matrix, top = (band // down).to(tl.int64), band % down * ROWS
    rows, columns = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    addresses = x + matrix * x_next + rows.to(tl.int64) * x_down + columns.to(tl.int64) * x_right
    tile = tl.load(addresses, mask=(rows < m) & (columns < k), other=0.0).to(tl.float32)

    scale = 1.0
    if KIND == "square":
        tile, scale = _block_codes(tile, tl.max(magnitude_bits(tile)), highest, least_scale, CASTS)
    elif KIND == "hifloat8":
        scale = tl.load(column_scales if row_scales is None else row_scales)
        tile = hifloat8_codes(tl.div_rn(tile, scale))

    PACKED: tl.constexpr = 2 if FRACTION_BITS == 1 else 1
    if row_codes is not None:
        codes = _line_bytes(
            tile, scale, row_scales, matrix, top, left, m, k, highest, least_scale, carry,
            KIND, FRACTION_BITS, LEAST_EXPONENT, LARGEST_EXPONENT, CASTS, ROWS, COLUMNS,
        )  # fmt: skip
        at, inside = _places(matrix, top, left // PACKED, m, row_bytes, ROWS, COLUMNS // PACKED)
        tl.store(row_codes + at, codes, mask=inside)
    if column_codes is not None:
        codes = _line_bytes(
            tl.trans(tile), scale, column_scales, matrix, left, top, k, m, highest, least_scale,
            carry, KIND, FRACTION_BITS, LEAST_EXPONENT, LARGEST_EXPONENT, CASTS, COLUMNS, ROWS,
        )  # fmt: skip
        # No kernel is specialised for M, so wide stores along it are chosen here.
        start, length = top // PACKED, tl.cdiv(m, PACKED)
        if length % 16 == 0:
            whole = in_grains(length, 16)
            wide, within = _places(matrix, left, start, k, whole, COLUMNS, ROWS // PACKED)
            tl.store(column_codes + wide, codes, mask=within)
        else:
            narrow, within = _places(matrix, left, start, k, length, COLUMNS, ROWS // PACKED)
            tl.store(column_codes + narrow, codes, mask=within)
