"""Quantizers that load a tile of a stack once, and write it along its rows, its columns or both."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.formats.hifloat8 import code_table
from qgemm._backends.triton.gemm.wgrad.group_offsets import block_table
from qgemm._backends.triton.quantize import rowwise
from qgemm._backends.triton.quantize.amax import FINISHED_ROWS, row_scales, tile_amax
from qgemm._backends.triton.quantize.dual_kernel import dual_codes
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import INTERPRETED, launch
from qgemm._core.formats import BLOCK, E2M1, HIFLOAT8, INT8, ROW_BLOCK, SQUARE_BLOCK, Format
from qgemm._core.groups import block_length
from qgemm._core.operand import Operand
from qgemm._core.problems import Quantize
from qgemm._core.sizes import aligned, ceil_div
from qgemm._core.sources import Gate, Gather

# Rows, columns and warps, measured on an H100: for `rows` alone, and with `columns`.
_TILES = {
    "mx": ((8, 512, 4), (64, 128, 4)),
    "tensor": ((16, 256, 4), (64, 64, 4)),
    "row": ((64, 64, 4), (64, 64, 4)),
    "block": ((32, BLOCK, 4), (BLOCK, BLOCK, 16)),
    "square": ((BLOCK, BLOCK, 8), (BLOCK, BLOCK, 16)),
}
_AMAX_TILE = (BLOCK, BLOCK, 8)
_GROUP_TILE = 4096  # elements, where a block of tokens sets the rows
_REGISTERS = 1024  # for a thread of each warp, in all, so that two programs share a processor
_GATE_WARPS = 8  # in place of 16, which would spill twice as much


class _Groups(NamedTuple):
    offsets: Tensor
    table: Tensor
    length: int  # of a block


@functools.cache
def _kind(format: Format) -> str | None:
    """The KIND that `dual_codes` writes `format` as, if it can."""
    if format.is_mx:
        return "mx" if format.element in (*formats.FP8, E2M1) else None
    if format.granularity == "tensor":
        return "tensor" if format.element is HIFLOAT8 else None
    if format.element not in (*formats.FP8, INT8) or format.scale_element is not formats.FLOAT32:
        return None
    return {None: "row", ROW_BLOCK: "block", SQUARE_BLOCK: "square"}.get(format.block)


def takes(problem: Quantize) -> bool:
    rows = problem.rows
    plain = not problem.static and rows.zero_points is None and rows.data.is_contiguous()
    return plain and _kind(rows.format) is not None


def run(problem: Quantize) -> None:
    x, rows, rule, columns = problem.x, problem.rows, problem.rule, problem.columns
    x, kind, groups = x if x.dim() == 3 else x[None], _kind(rows.format), None
    if problem.groups.offsets is not None:
        length = block_length(rows.format)
        groups = _Groups(*block_table(problem.groups.offsets, rows.data.shape[1], length), length)

    by_strips = kind in ("block", "square") and traits.of(x.device).largest_tile < BLOCK * BLOCK
    if groups is not None and problem.source is not None and (by_strips or kind == "tensor"):
        in_groups = torch.arange(rows.data.shape[1], device=x.device)[:, None] < groups.offsets[-1]
        x = problem.source.values(x[0], in_groups)[None]
        problem = problem._replace(source=None)
    if by_strips:
        by_rows = [(x, rows), (x.mT, columns)]
        if groups is not None:
            in_groups = torch.arange(x.shape[1], device=x.device)[:, None] < groups.offsets[-1]
            by_rows = [(torch.where(in_groups, x, 0), rows)]
            _launch(problem, x, None, columns, groups)
        for stack, target in by_rows:
            for index in range(len(stack)) if target is not None else ():
                assert target is not None
                rowwise.run(Quantize(stack[index], target.matrix(index), rule))
        return

    if kind == "tensor":
        assert rows.scales is not None
        rowwise.find_tensor_scale(
            rows.scales, (x.mT if x.stride(1) == 1 else x).flatten(0, 1), rule
        )
        if columns is not None and columns.scales is not None:
            columns.scales.copy_(rows.scales)
    transposed = groups is None and x.stride(2) != 1 and x.stride(1) == 1
    x, first, second = (x.mT, columns, rows) if transposed else (x, rows, columns)
    if kind == "row":
        _find_row_scales(problem, x, first, second, groups)
    _launch(problem, x, first, second, groups)


def _find_row_scales(
    problem: Quantize,
    x: Tensor,
    rows: Operand | None,
    columns: Operand | None,
    groups: _Groups | None,
) -> None:
    """No tile holds a whole row and a whole column, so a first pass finds the scales."""
    (count, m, k), (height, width, warps) = _shape(problem, x), _AMAX_TILE
    width = min(width, traits.of(x.device).largest_tile // height)
    source, constants, down, across = _source(problem, x, height, width, groups)
    of_rows = x.new_empty((count, across, m), dtype=torch.int32)
    of_columns = x.new_empty((count, down, k), dtype=torch.int32)
    programs, tile = count * down * across, {"ROWS": height, "COLUMNS": width, "num_warps": warps}
    launch(tile_amax, programs, *source, of_rows, of_columns, programs, **constants, **tile)
    for amax, target, offsets in (
        (of_rows, rows, None),
        (of_columns, columns, None if groups is None else groups.offsets),
    ):
        if target is not None and (scales := target.scales) is not None:
            (_, tiles, size), rule = amax.shape, problem.rule
            shares = ceil_div(size, FINISHED_ROWS)
            arguments = scales, amax, offsets, tiles, size, shares, rule.highest, rule.least_scale
            launch(row_scales, scales.numel() // size * shares, *arguments)


def _shape(problem: Quantize, x: Tensor) -> tuple[int, ...]:
    """That of the stack which is quantized."""
    return x.shape if problem.source is None else (*problem.rows.data.shape[:2], problem.rows.k)


def _source(
    problem: Quantize, x: Tensor, height: int, width: int, groups: _Groups | None
) -> tuple[tuple[Any, ...], dict[str, Any], int, int]:
    """The arguments and constants of `load_tile`, and the tiles down and across each matrix."""
    (count, m, k), source = _shape(problem, x), problem.source
    down, across = ceil_div(m, height) if groups is None else len(groups.table), ceil_div(k, width)
    table = (None, 0) if groups is None else (groups.table, len(groups.offsets) - 2)
    strides = x.stride(0) if count > 1 else 0, *x.stride()[1:]
    picks = source.picks if isinstance(source, Gather) else None
    gate: tuple[Any, ...] = None, None, None
    constants: dict[str, Any] = {"GATE": None, "INTERLEAVED": False, "PTX": False}
    if isinstance(source, Gate):
        gate = source.weights, source.grad, x.shape[2] // 2
        ptx = traits.of(x.device).ptx and not INTERPRETED
        constants = {"GATE": source.activation, "INTERLEAVED": source.interleaved, "PTX": ptx}
    return (x, *strides, m, k, down, across, *table, picks, *gate), constants, down, across


def _launch(
    problem: Quantize,
    x: Tensor,
    rows: Operand | None,
    columns: Operand | None,
    groups: _Groups | None,
) -> None:
    format, rule, device = problem.rows.format, problem.rule, traits.of(x.device)
    kind, element = _kind(format), format.element
    height, width, warps = _TILES[str(kind)][columns is not None]
    if groups is not None and (height != groups.length or rows is None):
        height, width, warps = groups.length, _GROUP_TILE // groups.length, 4
    is_large = warps == 16
    if is_large and isinstance(problem.source, Gate):
        warps = _GATE_WARPS
    source, constants, down, across = _source(problem, x, height, width, groups)
    weights_grad, kept = problem.source[-2:] if isinstance(problem.source, Gate) else (None, None)
    shares = None if weights_grad is None else weights_grad.new_empty(across, len(weights_grad))
    # Columns are written in whole wide stores, so that one kernel serves every M.
    padded = columns
    if columns is not None and (length := aligned(columns.data.shape[2])) != columns.data.shape[2]:
        padded = columns._replace(data=columns.data.new_empty(*columns.data.shape[:2], length))
    casts, carry = device.fp8 and device.fp8_casts, element.carry(kind == "mx" and problem.round_up)
    launch(
        dual_codes,
        len(x) * down * across,
        *(*source, shares, kept, *_outputs(rows), *_outputs(padded)),
        code_table(x.device) if kind == "tensor" else None,
        # Under an MX scale that is rounded up, a cast needs no clamp.
        *(None if casts and carry else rule.highest, rule.least_scale, carry),
        **constants,
        KIND=kind,
        BY_BLOCK=problem.columns is not None,
        FRACTION_BITS=element.fraction_bits,
        LEAST_EXPONENT=element.least_exponent,
        LARGEST_EXPONENT=element.largest_exponent,
        HADAMARD=problem.hadamard and kind == "mx",
        CASTS=casts,
        ROWS=height,
        COLUMNS=width,
        num_warps=warps,
        # Only NVIDIA's compiler has the option.
        **({"maxnreg": _REGISTERS // warps} if casts and is_large else {}),
    )
    if shares is not None:
        torch.sum(shares, 0, out=weights_grad)
    if padded is not columns and padded is not None and columns is not None:
        columns.data.copy_(padded.data[..., : columns.data.shape[2]])


def _outputs(target: Operand | None) -> tuple[Any, ...]:
    if target is None:
        return None, 0, None
    return target.data.view(torch.int8), target.data.shape[-1], target.scales
