"""Launches the grouped GEMM: a schedule of tiles, then one kernel, whose tiling is chosen here."""

import functools
from typing import Any

from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import operands, promotion, schedule, strided, tilings
from qgemm._backends.triton.gemm.epilogue import row_scales, stacked, with_strides
from qgemm._backends.triton.gemm.grouped_kernel import grouped_gemm
from qgemm._backends.triton.gemm.tilings import ROOMY, Tiling
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import adjacent_columns, launch
from qgemm._core import invariance
from qgemm._core.epilogue import ExpertGate
from qgemm._core.formats import E4M3, Format
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm, is_w8a8
from qgemm._core.sizes import ceil_div

_STEP_BYTES = 128  # of a row in a step of K: the widest swizzle, and one block of FP8
_FULL_ROWS = 64  # of Hopper's MMA
_CRAMPED = 99 * 1024  # bytes of shared memory: with less, no tile has a side of 128
_SHORT = 4  # steps of K, up to which a tile's time is mostly its start and its end
_LONG = 16  # steps of K, from which the start and the end no longer matter


def run(problem: Gemm) -> None:
    out, a, b, epilogue, groups = problem[:5]
    assert groups.offsets is not None
    if a.format.element.bits <= 8 and not is_w8a8(a.format, b.format):
        # These come from training, with so many rows that each code is best decoded only once.
        a, b = (operands.decoded(operand, formats.BFLOAT16) for operand in (a, b))
        a, b = (operand._replace(data=operand.data[..., : operand.k]) for operand in (a, b))
    m, n = out.shape
    rows = tile_rows(m, len(groups.offsets), a.format, b)
    if groups.problem_sizes is None:
        tiles = schedule.from_ends(groups.offsets, m, rows, rest=True)
    else:
        sizes = groups.problem_sizes if groups.strides is None else strided.run(problem)
        tiles = schedule.from_problems(groups.offsets, sizes, n, m, rows)
    multiply(out, a, b, epilogue.bias, tiles)


def _needs_small_tiles(a: Format, b: Format, k: int, device: traits.Traits) -> bool:
    """Decoded and float32 operands take more room, and narrow loads an address for each element."""
    mma = formats.mma_type(a, b, device.fp8)
    wide = formats.needs_decoding(b, mma) or mma is formats.FLOAT32
    return wide or device.shared_memory < _CRAMPED or k % operands.GRAIN != 0


def _is_sliced(a: Format, b: Format, k: int, device: traits.Traits) -> bool:
    return k % (operands.GRAIN * b.element.packing) == 0 and tilings.suits_slices(device, a, b)


def tile_rows(m: int, count: int, a: Format, *weights: Operand) -> int:
    """The height of the tiles in which `m` rows, spread over `count` groups, meet `weights`."""
    if invariance.is_on():  # at this height, no tiling depends on the number of tiles
        return _FULL_ROWS
    rows, device = schedule.tile_rows(m, count), traits.of(weights[0].data.device)
    few = rows <= tilings.MOST_SLICED_TOKENS
    if few and all(_is_sliced(a, b.format, b.k, device) for b in weights):
        return tilings.sliced_rows(device, ceil_div(2 * m, count))  # few groups have twice the mean
    if rows > _FULL_ROWS:
        # Block scales need a second accumulator. With 64 rows two programs still share a
        # processor, and one scales its accumulators while the other multiplies.
        for b in weights:
            if b.format.block is not None or _needs_small_tiles(a, b.format, b.k, device):
                return _FULL_ROWS
    return rows


def choose_tiling(
    a: Format, b: Format, shape: tuple[int, ...], rows: int, slots: int, device: traits.Traits
) -> Tiling:
    (count, n, k), step = shape, _STEP_BYTES // b.dtype.itemsize
    if rows <= 16 and _is_sliced(a, b, k, device):
        return tilings.sliced(device, rows, slots, n, 0, b)[0]
    if b.element.bits <= 8 and not is_w8a8(a, b):
        tiling = Tiling(rows, 64, 4, 3, 128 if rows <= 32 else 64, swapped=True, clamped=True)
        return tilings.within_blocks(tiling, a, b)
    steps = ceil_div(k, step)
    if _needs_small_tiles(a, b, k, device):
        columns, warps, stages = 64, 4, 3
    elif device.shared_memory < ROOMY:
        columns, warps, stages = (64, 4, 4) if rows < _FULL_ROWS else (128, rows // 16, 3)
    elif rows == 128 and k > promotion.INTERVAL and formats.mma_type(a, b, device.fp8) is E4M3:
        columns, warps, stages = 128, 8, 5  # beside its pointers, a thread has room for 2 * 64 sums
    elif rows == 128:
        # One wide tile reads least from L2. Two narrower ones hide each other's start and end.
        wide = steps >= _LONG and slots >= 2 * count and slots * n >= 512 * device.processors
        columns, warps, stages = (256, 8, 4) if wide else (128, 4, 3)
    elif steps <= _SHORT or rows == _FULL_ROWS:
        columns, warps, stages = 128, 4, 3 if steps <= _SHORT else 4
    # Reading the weights is all that takes time. The fewer the programs, the more bytes each
    # must have on their way.
    elif slots * ceil_div(n, 64) > 2 * device.processors:
        columns, warps, stages = 64, 4, 5
    elif b.block is not None:
        columns, warps, stages = 64, 4, 8
    else:
        columns, warps, stages, step = 64, 4, 5, 2 * step
    tiling = Tiling(rows, columns, warps, stages, step, swapped=rows < _FULL_ROWS)
    return tilings.within_blocks(tiling, a, b)


def multiply(
    out: Tensor,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    tiles: schedule.Schedule,
    *,
    gather: Tensor | None = None,
    topk: int = 1,
    scatter: Tensor | None = None,
    gate: ExpertGate | None = None,
) -> None:
    """Row r of a tile is row `gather[r] // topk` of `a`, and row `scatter[r]` of `out`.

    With a `gate`, `out` holds an expert's hidden units.
    """
    slots, n, device = tiles.table.shape[0], out.shape[1], traits.of(out.device)
    b = operands.zero_points_in_blocks(b)
    tokens, weights, fp8 = adjacent_columns(a.data), b.data, device.fp8
    # 8-bit tensor cores read along K, and gate and up rows alternate in a tile.
    if weights.stride(2) != 1 and (weights.itemsize == 1 or (gate and gate.gated)):
        weights = weights.contiguous()
    if not fp8:
        tokens, weights = formats.loadable(tokens, fp8), formats.loadable(weights, fp8)
    count, channels, width = weights.shape
    shape, strides = (count, channels, a.k), weights.stride()
    programs, constants = _plan(a.format, b.format, shape, tiles.rows, slots, gate, device)
    launch(
        grouped_gemm,
        programs,
        *(out, *out.stride(), n, a.k, tiles.table, slots, gather, topk, scatter),
        *(tokens, tokens.stride(0), weights, *strides, width),
        *operands.block_scales(a, fp8)[:3],
        *operands.block_scales(b, fp8, rank=3),
        *with_strides(row_scales(a)),
        *stacked(row_scales(b)),
        *stacked(bias),
        **constants,
    )


@functools.lru_cache(maxsize=4096)
def _plan(
    a: Format,
    b: Format,
    shape: tuple[int, int, int],
    rows: int,
    slots: int,
    gate: ExpertGate | None,
    device: traits.Traits,
) -> tuple[int, dict[str, Any]]:
    """The programs and the constants of a launch."""
    tiling = choose_tiling(a, b, shape, rows, slots, device)
    pair = gate.halves if gate else 1
    n, width = shape[1] // pair, tiling.columns // pair
    in_one_block = False
    if a.block is not None and is_w8a8(a, b):
        # A tile's up channels start at n, so they may straddle two blocks.
        in_one_block = (b.block_rows | (n if pair == 2 else 0)) % width == 0
    return slots * ceil_div(n, width), {
        **tiling.constants(device, shape[2], a, b),
        **({name.upper(): value for name, value in gate._asdict().items()} if gate else {}),
        "IN_ONE_BLOCK": in_one_block,
    }
