"""Launches the fused reduction, in tiles that follow its input's contiguous axis."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.reduce import callbacks
from qgemm._backends.triton.reduce.kernel import fused_reduce
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch, power_of_two
from qgemm._core import invariance
from qgemm._core.formats import MX_BLOCK, UNSCALED
from qgemm._core.problems import FLEX_LIMITS, Reduce
from qgemm._core.sizes import ceil_div

_AXES = ((1, 0, 2), (0, 1, 2), (0, 2, 1))  # for each `dim`, those of the rows, terms and columns
_ABSENT = (None, None, None, None)

_LOAD_BYTES = 16  # the widest load of one thread
_DEPTH = 8  # loads that a thread has in flight
_MASKED_MX_DEPTH = 2  # each term then takes so many registers that more threads do better
_BYTES_IN_FLIGHT = 208  # of one thread: a quarter of the registers that it may have
_FEW_TERMS = 32  # up to here, one thread adds up all of a column
_RUN_LOADS = 16  # side by side in a row of a long sum: 256 bytes, which DRAM serves at full rate
_PROGRAMS_TO_FILL = 8  # on each processor
_LEAST_STEPS = 4  # in one split of a long sum


class _Tiling(NamedTuple):
    depth: int
    rows: int
    lanes: int
    columns: int
    warps: int


def reduce(problem: Reduce) -> None:
    x, y, axes = problem.x, problem.y, _AXES[problem.dim]
    kernel, extras, shrink = fused_reduce, (), 1
    if problem.first is not None or problem.second is not None:
        kernel = callbacks.kernel_with(problem.first, problem.second)
        extras = sum(
            (each.args for each in (problem.first, problem.second) if each is not None), ()
        )
        shrink = 1 if problem.first is None else problem.first.shrink
    shape, strides = x.shape, x.stride()
    rows, terms, columns = shape[axes[0]], shape[axes[1]], shape[axes[2]]
    if problem.picks is not None:
        terms = problem.picks.shape[1]
    down, next_, right = strides[axes[0]], strides[axes[1]], strides[axes[2]]
    mask, scale = _broadcast(problem.mask, axes, rows), _broadcast(problem.scale, axes, rows)

    # `fast` is where the contiguous axis has its stride in `mask` and `scale`.
    along: str | None
    if right == 1 and (columns > 1 or next_ != 1):
        along, fast, grain = "columns", 3, math.gcd(16, columns, down, next_)
    elif next_ == 1 and problem.picks is None:
        along, fast, grain = "terms", 2, math.gcd(16, terms, down, right)
    else:
        along, fast, grain = "rows" if down == 1 else None, 1, 1
    widths = (x.itemsize, *(each[0].itemsize for each in (mask, scale) if each[fast] is not None))
    least = shrink if problem.y_mxscale is None else shrink * MX_BLOCK
    if problem.x_mxscale is not None:
        least = max(least, MX_BLOCK)
    device = traits.of(x.device)
    sizes = (power_of_two(terms), power_of_two(columns))
    depth = _DEPTH if problem.x_mxscale is None or problem.mask is None else _MASKED_MX_DEPTH
    tiling = _tiling(along, *sizes, least, widths, depth, device.largest_tile)
    across = ceil_div(columns, tiling.columns)
    programs = ceil_div(rows, tiling.rows) * across
    steps = ceil_div(terms, tiling.depth * tiling.lanes)

    # A long sum with few results would leave processors idle, so it is summed in splits first.
    splits = min(_PROGRAMS_TO_FILL * device.processors // programs, steps // _LEAST_STEPS)
    if invariance.is_on():
        splits = 1
    rest = None
    if splits > 1:
        partial = x.new_empty((splits, rows, columns), dtype=torch.float32)
        rest = problem._replace(
            x=partial, dim=0, mask=None, scale=None, x_mxscale=None, x_scale=None, picks=None
        )
        y, kernel, extras, shrink = partial[0], fused_reduce, (), 1
        problem = Reduce(y, *problem[1:7])._replace(picks=problem.picks)
        programs, steps = programs * splits, ceil_div(steps, splits)

    decoder = formats.decoder(UNSCALED[x.dtype], formats.FLOAT32)
    x = formats.loadable(x, device.fp8 and x.dtype != torch.float8_e4m3fnuz)
    element = UNSCALED[y.dtype].element
    x_mx, y_mx = problem.x_mxscale, problem.y_mxscale
    launch(
        kernel,
        programs,
        *(y.view(torch.int8) if y.itemsize == 1 else y, *y.stride(), x, down, next_, right),
        *(rows, terms, columns, columns // shrink, across, steps, splits if splits > 1 else None),
        problem.picks,
        *mask,
        *scale,
        *(_ABSENT if x_mx is None else (x_mx, *(x_mx.stride(axis) for axis in axes))),
        *(y_mx, None if y_mx is None else y_mx.stride(0)),
        *_flexpoint(problem, rows),
        *extras,
        DEPTH=tiling.depth,
        ROWS=tiling.rows,
        LANES=tiling.lanes,
        COLUMNS=tiling.columns,
        Y_COLUMNS=tiling.columns // shrink,
        ALONG=along,
        GRAIN=grain,
        MASK_IN_FULL=mask[fast] is not None or (x_mx is not None and mask[3] is not None),
        SCALE_IN_FULL=scale[fast] is not None,
        SATURATE=problem.saturate_inf,
        LIMIT=FLEX_LIMITS[y.dtype],
        FRACTION_BITS=element.fraction_bits,
        LARGEST_EXPONENT=None if y_mx is None else element.largest_exponent,
        MX_CARRY=None if y_mx is None else element.carry(round_up=True),
        FNUZ=y.dtype == torch.float8_e4m3fnuz,
        DECODER=decoder,
        CASTS=y.itemsize == 1 and device.fp8_casts,
        num_warps=tiling.warps,
    )
    if rest is not None:
        reduce(rest)


def _flexpoint(problem: Reduce, rows: int) -> list[Any]:
    """Each tensor, and its stride if it has batches. Then the rows of a batch."""
    actual = None if problem.actual_scale is None else problem.actual_scale.view(torch.int32)
    arguments: list[Any] = []
    batch_rows = None
    for vector in (problem.x_scale, problem.expected_scale, actual, problem.checksum_scale):
        if vector is None or len(vector) == 1:
            arguments += (vector, None)
        else:
            arguments += (vector, vector.stride(0))
            batch_rows = rows // len(vector)
    return [*arguments, batch_rows]


def _broadcast(tensor: Tensor | None, axes: tuple[int, int, int], rows: int) -> tuple[Any, ...]:
    """A tensor and its strides, with None for each axis that it is the same along.

    A single row keeps its stride, so that one token takes the same kernel as many.
    """
    if tensor is None:
        return _ABSENT
    shape, strides = tensor.shape, tensor.stride()
    down = strides[axes[0]] or None if shape[axes[0]] == rows else None
    return tensor, down, *(strides[axis] or None if shape[axis] > 1 else None for axis in axes[1:])


@functools.cache
def _tiling(
    along: str | None,
    terms: int,
    columns: int,
    least_columns: int,
    widths: tuple[int, ...],
    most_depth: int,
    largest_tile: int,
) -> _Tiling:
    """Sizes are powers of two, and `widths` the item sizes of the tensors that are read in full.

    The count of rows plays no part, so that a new one compiles nothing.
    """
    load = _LOAD_BYTES // min(widths)
    warps, size = 4, 128 * load
    in_flight = power_of_two(_BYTES_IN_FLIGHT // (load * sum(widths)) + 1) // 2
    deepest = min(in_flight, most_depth, largest_tile // size)
    if least_columns > size:  # a callback's whole runs, which leave room for fewer terms
        size, deepest = least_columns, max(deepest * size // least_columns, 1)
    if along == "terms":
        lanes = min(terms, 32 * load)
        depth = min(terms // lanes, deepest)
        size = max(size, min(size * deepest // depth, 4096))
        lanes = min(lanes, size // least_columns)
        widest = size // lanes
    elif terms <= _FEW_TERMS:
        lanes, depth = 1, min(max(terms, 4), deepest)
        if depth == _DEPTH and size >= 2 * least_columns:
            warps, size = 2, size // 2
        widest = size if along == "columns" else _RUN_LOADS
    else:
        depth, widest = deepest, _RUN_LOADS * load if along == "columns" else 1
        across = max(min(columns, widest), least_columns)
        lanes = max(min(terms // depth, size // across, 8 if along == "rows" else size), 1)
    columns = max(min(columns, widest), least_columns)
    return _Tiling(depth, max(size // (lanes * columns), 1), lanes, columns, warps)
