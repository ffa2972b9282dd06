"""Quantizers. A program takes ROWS rows, COLUMNS at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import BLOCK, Tile, ceil_div
from qgemm._backends.rule import ScaleRule
from qgemm._backends.triton.formats.codes import encode
from qgemm._backends.triton.quantize.scales import asymmetric_scale, magnitude_bits, symmetric_scale
from qgemm._backends.triton.runtime.launch import launch

_FRACTION_BITS = {torch.int8: 0, torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}

_WIDE = {"ROWS": 4, "COLUMNS": 1024, "num_warps": 8}
_AMAX_TILE = _WIDE | {"ROWS": 8}
_NARROW = {"ROWS": 32, "COLUMNS": BLOCK, "num_warps": 8}
_SQUARE = {"ROWS": BLOCK, "COLUMNS": 32, "num_warps": 8}


def quantize_static(
    codes: Tensor, x: Tensor, scales: Tensor, tile: Tile, azp: Tensor | None
) -> None:
    limits = (torch.finfo if codes.is_floating_point() else torch.iinfo)(codes.dtype)
    programs, across = _grid(x, _WIDE)
    launch(
        static_codes,
        programs,
        *(*_matrix(x), *x.shape, across, *_matrix(codes.view(torch.int8))),
        *(*_matrix(scales), *tile, azp, float(limits.min), float(limits.max)),
        FRACTION_BITS=_FRACTION_BITS[codes.dtype],
        TILED=scales.numel() > 1,
        **_WIDE,
    )


def quantize_tensor(codes: Tensor, scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    find_tensor_scale(scale, x, rule)
    quantize_static(codes, x, scale.view(1, 1), (x.shape[0], x.shape[1]), None)


def find_tensor_scale(scale: Tensor, x: Tensor, rule: ScaleRule) -> None:
    programs, across = _grid(x, _AMAX_TILE)
    amax_bits = x.new_zeros(1, dtype=torch.int32)
    launch(tensor_amax, programs, *_matrix(x), *x.shape, across, amax_bits, **_AMAX_TILE)
    limits = (rule.highest, rule.least_amax, rule.least_scale)
    launch(tensor_scale, 1, amax_bits, scale, *limits, POWER_OF_TWO=rule.power_of_two, num_warps=1)


def quantize_tiles(
    codes: Tensor,
    scales: Tensor,
    x: Tensor,
    tile: Tile,
    rule: ScaleRule,
    azp: Tensor | None,
    scale_ub: Tensor | None,
) -> None:
    rows, columns = tile
    shape = _SQUARE if rows > 1 else _NARROW if columns <= BLOCK else _WIDE
    across = scales.shape[1]
    launch(
        dynamic_codes,
        ceil_div(len(x), shape["ROWS"]) * across,
        *(*_matrix(x), *x.shape, across, *_matrix(codes.view(torch.int8))),
        *(*_matrix(scales), *_matrix(azp), columns, scale_ub),
        *(rule.lowest, rule.highest, rule.least_amax, rule.least_scale),
        FRACTION_BITS=_FRACTION_BITS[codes.dtype],
        POWER_OF_TWO=rule.power_of_two,
        SPAN_ZERO=rule.span_zero and azp is not None,
        ROWS_SHARE=rows > 1,
        **shape,
    )


def _matrix(matrix: Tensor | None) -> tuple[Any, ...]:
    return (None, 0, 0) if matrix is None else (matrix, *matrix.stride())


def _grid(x: Tensor, tile: dict[str, int]) -> tuple[int, int]:
    """How many programs cover `x` with one load each, and how many of them lie side by side."""
    across = ceil_div(x.shape[1], tile["COLUMNS"])
    return ceil_div(x.shape[0], tile["ROWS"]) * across, across


@triton.jit
def _place(
    first_program: tl.tensor, across: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, as a column, and its place among those side by side."""
    program = first_program + tl.program_id(0)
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
    """Raise `amax_bits` to the bits of the largest magnitude. The programs' order cannot change it.

    Rows go from last to first, so the pass that follows starts on what is still in L2.
    """
    rows, place = _place(first_program, across, ROWS)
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
        *("m", "across", "scales", "scales_down", "scales_right", "tile_rows", "tile_columns"),
        "first_program",
    ],
    do_not_specialize_on_alignment=["azp"],
)
def static_codes(
    x: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    codes_right: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    tile_rows: tl.tensor,
    tile_columns: tl.tensor,
    azp: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    first_program: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    TILED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A tensor's `down` and `right` are its strides to the next row and the next column."""
    rows, place = _place(first_program, across, ROWS)
    columns = place * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < m) & (columns < k)
    if TILED:
        tiles = rows // tile_rows * scales_down + columns // tile_columns * scales_right
        scale = tl.load(scales + tiles, mask=inside, other=1.0)
    else:
        scale = tl.load(scales)
    zero_point = 0.0 if azp is None else tl.load(azp).to(tl.float32)
    scaled = _load(x + rows * x_down + columns * x_right, inside) * tl.div_rn(1.0, scale)
    encoded = encode(scaled, zero_point, lowest, highest, FRACTION_BITS)
    tl.store(codes + rows * codes_down + columns * codes_right, encoded, mask=inside)


@triton.jit(
    do_not_specialize=[
        *("m", "across", "scales", "scales_down", "scales_right", "azp_down", "azp_right"),
        "first_program",
    ],
    do_not_specialize_on_alignment=["azp", "scale_ub"],
)
def dynamic_codes(
    x: tl.tensor,
    x_down: tl.tensor,
    x_right: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    codes_right: tl.tensor,
    scales: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    azp: tl.tensor,
    azp_down: tl.tensor,
    azp_right: tl.tensor,
    tile_columns: tl.tensor,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Read one tile's columns twice: for their range, then for their codes.

    Each row has its own scale, unless ROWS_SHARE one.
    """
    rows, tile = _place(first_program, across, ROWS)
    first = tile * tile_columns
    end = tl.minimum(first + tile_columns, k)
    x_rows = x + rows * x_down
    steps = tl.arange(0, COLUMNS).to(tl.int64)[None, :]  # the interpreter narrows `start`

    amaxes = tl.zeros((ROWS, COLUMNS), tl.int32)
    lows = tl.full((ROWS, COLUMNS), float("inf"), tl.float32)
    highs = -lows
    for start in range(first, end, COLUMNS):
        columns = start + steps
        inside = (rows < m) & (columns < end)
        values = _load(x_rows + columns * x_right, inside)
        amaxes = tl.maximum(amaxes, magnitude_bits(values))
        if azp is not None:
            lows = tl.where(inside, tl.minimum(lows, values), lows)
            highs = tl.where(inside, tl.maximum(highs, values), highs)

    amax_bits = tl.max(amaxes, 1, keep_dims=True)
    scale_rows, writes = rows, rows < m
    if ROWS_SHARE:
        amax_bits = tl.max(amax_bits, 0, keep_dims=True).broadcast_to(ROWS, 1)
        scale_rows, writes = rows // ROWS, tl.arange(0, ROWS)[:, None] == 0
    amax = amax_bits.to(tl.float32, bitcast=True)
    if azp is None:
        scale = symmetric_scale(amax, scale_ub, highest, least_amax, least_scale, POWER_OF_TWO)
        zero_point = 0.0
    else:
        low, high = tl.min(lows, 1, keep_dims=True), tl.max(highs, 1, keep_dims=True)
        scale, zero_point = asymmetric_scale(amax, low, high, least_scale, SPAN_ZERO)
        tl.store(azp + rows * azp_down + tile * azp_right, zero_point.to(tl.int32), mask=writes)
    tl.store(scales + scale_rows * scales_down + tile * scales_right, scale, mask=writes)

    for start in range(first, end, COLUMNS):
        columns = start + steps
        inside = (rows < m) & (columns < end)
        scaled = tl.div_rn(_load(x_rows + columns * x_right, inside), scale)
        encoded = encode(scaled, zero_point, lowest, highest, FRACTION_BITS)
        tl.store(codes + rows * codes_down + columns * codes_right, encoded, mask=inside)
