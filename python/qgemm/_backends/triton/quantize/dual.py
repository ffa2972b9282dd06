"""Quantizers that load a tile once, and write it along its rows, its columns or both."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._backends.encodings import MX_ELEMENTS, Coded
from qgemm._backends.protocol import BLOCK, Tile, ceil_div
from qgemm._backends.rule import ScaleRule
from qgemm._backends.token_blocks import block_length
from qgemm._backends.triton.formats.hifloat8 import code_table
from qgemm._backends.triton.gemm.group_offsets import block_table
from qgemm._backends.triton.quantize.amax import FINISHED_CHANNELS, channel_scales, tile_amax
from qgemm._backends.triton.quantize.dual_kernel import dual_codes
from qgemm._backends.triton.quantize.rowwise import find_tensor_scale, quantize_tiles
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch

_FRACTION_BITS = {torch.int8: 0, torch.float8_e5m2: 2}  # where they are not 3

# Rows, columns and warps, measured on an H100: for `rows` alone, and with `columns`.
_TILES = {
    "mx": ((8, 512, 4), (64, 128, 4)),
    "tensor": ((16, 256, 4), (64, 64, 4)),
    "line": ((64, 64, 4), (64, 64, 4)),
    "block": ((32, BLOCK, 4), (BLOCK, BLOCK, 16)),
    "square": ((BLOCK, BLOCK, 8), (BLOCK, BLOCK, 16)),
}
_AMAX_TILE = (BLOCK, BLOCK, 8)
_GROUP_TILE = 4096  # elements, where a block of tokens sets the rows
_REGISTERS = 64  # for a thread of 16 warps, so that two programs share a processor
_GRAIN = 16  # bytes, of the widest store


class _Groups(NamedTuple):
    group_offsets: Tensor
    table: Tensor
    length: int  # of a block


def quantize_mx(x: Tensor, rows: Coded, columns: Coded | None, round_up: bool) -> None:
    _mx(x, rows, columns, round_up)


def quantize_hifloat8(x: Tensor, rows: Coded, columns: Coded | None, rule: ScaleRule) -> None:
    _hifloat8(x, rows, columns, rule)


def quantize_blocks(
    x: Tensor, rows: Coded, columns: Coded | None, tile: Tile, rule: ScaleRule
) -> None:
    if _holds_a_square(x):
        _launch(x, rows, columns, "square" if tile[0] > 1 else "block", rule)
        return
    for stack, coded in ((x, rows), (x.mT, columns)):
        for matrix, codes, scales in () if coded is None else zip(stack, *coded, strict=True):
            quantize_tiles(codes, scales, matrix, tile, rule, None, None)


def quantize_lines(x: Tensor, rows: Coded, columns: Coded, rule: ScaleRule) -> None:
    if _is_transposed(x):
        x, rows, columns = x.mT, columns, rows
    _lines(x, rows, columns, rule)


def quantize_groups(
    x: Tensor,
    ends: Tensor,
    rows: Coded,
    columns: Coded,
    scaling: str,
    rule: ScaleRule,
    round_up: bool,
    hadamard: bool,
) -> None:
    length = block_length(scaling)
    groups = _Groups(*block_table(ends, x.shape[1], length), length)
    if scaling == "mx":
        _mx(x, rows, columns, round_up, groups, hadamard)
    elif scaling == "tensor":
        _hifloat8(x, rows, columns, rule, groups)
    elif scaling == "line":
        _lines(x, rows, columns, rule, groups)
    elif _holds_a_square(x):
        _launch(x, rows, columns, "block", rule, groups)
    else:
        in_groups = torch.arange(x.shape[1], device=x.device)[:, None] < groups.group_offsets[-1]
        values = torch.where(in_groups, x[0], 0)
        quantize_tiles(rows.codes[0], rows.scales[0], values, (1, BLOCK), rule, None, None)
        _launch(x, None, columns, "block", rule, groups)


def _holds_a_square(x: Tensor) -> bool:
    return traits.of(x.device).largest_tile >= BLOCK * BLOCK


def _is_transposed(x: Tensor) -> bool:
    return x.stride(2) != 1 and x.stride(1) == 1


def _mx(
    x: Tensor,
    rows: Coded,
    columns: Coded | None,
    round_up: bool,
    groups: _Groups | None = None,
    hadamard: bool = False,
) -> None:
    element = MX_ELEMENTS[rows.codes.dtype]
    _launch(
        *(x, rows, columns, "mx", ScaleRule(-element.largest, element.largest), groups),
        carry=element.carry(round_up),
        FRACTION_BITS=element.fraction_bits,
        LEAST_EXPONENT=element.least_exponent,
        LARGEST_EXPONENT=element.largest_exponent,
        HADAMARD=hadamard,
    )


def _hifloat8(
    x: Tensor, rows: Coded, columns: Coded | None, rule: ScaleRule, groups: _Groups | None = None
) -> None:
    in_order = x.mT if x.stride(1) == 1 else x
    find_tensor_scale(rows.scales, in_order.flatten(0, 1), rule)
    if columns is not None:
        columns.scales.copy_(rows.scales)
    _launch(x, rows, columns, "tensor", rule, groups)


def _lines(
    x: Tensor, rows: Coded, columns: Coded, rule: ScaleRule, groups: _Groups | None = None
) -> None:
    """No tile holds a whole row and a whole column, so a first pass finds the scales."""
    (count, m, k), (height, width, warps) = x.shape, _AMAX_TILE
    width = min(width, traits.of(x.device).largest_tile // height)
    source, down, across = _source(x, height, width, groups)
    of_rows = x.new_empty((count, across, m), dtype=torch.int32)
    of_columns = x.new_empty((count, down, k), dtype=torch.int32)
    programs, tile = count * down * across, {"ROWS": height, "COLUMNS": width, "num_warps": warps}
    launch(tile_amax, programs, *source, of_rows, of_columns, programs, **tile)
    for amaxes, scales, group_offsets in (
        (of_rows, rows.scales, None),
        (of_columns, columns.scales, None if groups is None else groups.group_offsets),
    ):
        _, parts, lines = amaxes.shape
        shares, limits = ceil_div(lines, FINISHED_CHANNELS), (rule.highest, rule.least_scale)
        programs = scales.numel() // lines * shares
        launch(
            channel_scales, programs, scales, amaxes, group_offsets, parts, lines, shares, *limits
        )
    fraction_bits = _FRACTION_BITS.get(rows.codes.dtype, 3)
    _launch(x, rows, columns, "line", rule, groups, FRACTION_BITS=fraction_bits)


def _source(
    x: Tensor, height: int, width: int, groups: _Groups | None
) -> tuple[tuple[Any, ...], int, int]:
    """What `load_tile` reads, and the tiles down and across each matrix."""
    count, m, k = x.shape
    down, across = ceil_div(m, height) if groups is None else len(groups.table), ceil_div(k, width)
    table = (None, 0) if groups is None else (groups.table, len(groups.group_offsets) - 2)
    strides = x.stride(0) if count > 1 else 0, *x.stride()[1:]
    return (x, *strides, m, k, down, across, *table), down, across


def _launch(
    x: Tensor,
    rows: Coded | None,
    columns: Coded | None,
    kind: str,
    rule: ScaleRule,
    groups: _Groups | None = None,
    carry: int = 0,
    **element: int,
) -> None:
    if groups is None and _is_transposed(x):
        x, rows, columns = x.mT, columns, rows
    height, width, warps = _TILES[kind][columns is not None]
    if groups is not None and (height != groups.length or rows is None):
        height, width, warps = groups.length, _GROUP_TILE // groups.length, 4
    source, down, across = _source(x, height, width, groups)
    device, padded = traits.of(x.device), _for_wide_stores(columns)
    casts = device.fp8 and device.fp8_casts
    options = {"FRACTION_BITS": 3, "LEAST_EXPONENT": 0, "LARGEST_EXPONENT": 0, "HADAMARD": False}
    if casts and warps == 16:  # only NVIDIA's compiler has the option
        options["maxnreg"] = _REGISTERS
    # Under an MX scale that is rounded up, a cast needs no clamp.
    highest = None if casts and carry else rule.highest
    launch(
        dual_codes,
        len(x) * down * across,
        *(*source, *_outputs(rows), *_outputs(padded)),
        code_table(x.device) if kind == "tensor" else None,
        *(highest, rule.least_scale, carry),
        KIND=kind,
        BY_BLOCK=groups is not None or None not in (rows, columns),
        CASTS=casts,
        ROWS=height,
        COLUMNS=width,
        num_warps=warps,
        **options | element,
    )
    if padded is not columns and padded is not None and columns is not None:
        columns.codes.copy_(padded.codes[..., : columns.codes.shape[2]])


def _for_wide_stores(columns: Coded | None) -> Coded | None:
    """`columns`, or a stand-in whose lines fill whole stores, so that one kernel serves every M."""
    if columns is None or columns.codes.shape[2] % _GRAIN == 0:
        return columns
    count, lines, size = columns.codes.shape
    return Coded(columns.codes.new_empty(count, lines, size + -size % _GRAIN), columns.scales)


def _outputs(coded: Coded | None) -> tuple[Any, ...]:
    if coded is None:
        return None, 0, None
    return coded.codes.view(torch.int8), coded.codes.shape[2], coded.scales
