"""Weight gradients of FP8 codes, on a device with descriptors and room for two programs.

Each 128 tokens' product leaves the tensor cores, to be scaled and added in float32. While one
program adds, the other multiplies. A tile is two MMA tiles that take turns with one product's
registers, so it reads no more from L2 than a square would. A program takes a run of tiles in one
loop, so that the next tile's loads are on their way while it writes this one.
"""

import triton
import triton.language as tl

from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.wgrad.kernel import scaled, span_of, write_tile
from qgemm._core.formats import BLOCK

MMA_ROWS, STAGES = 64, 3
_MMA_ROWS, _STAGES, _BLOCK = tl.constexpr(MMA_ROWS), tl.constexpr(STAGES), tl.constexpr(BLOCK)
_PIECE = tl.constexpr(8192)  # bytes


@triton.jit
def _added(
    total: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    x_scales: tl.tensor,
    y_scales: tl.tensor,
    SCALING: tl.constexpr,
    COMPILED: tl.constexpr,
) -> tl.tensor:
    if SCALING == "block":
        total += tl.dot(x, tl.trans(y)) * y_scales[None, :] * x_scales[:, None]
    else:
        total += tl.dot(x, tl.trans(y), max_num_imprecise_acc=_BLOCK)
    if COMPILED:  # Finish the additions here. Left until after the next product, both would spill.
        total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, is_pure=False, pack=1)
    return total


@triton.jit
def _write_in_pieces(
    total: tl.tensor,
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Results pass through shared memory, where the stages leave little room."""
    HALF: tl.constexpr = total.shape[1] // 2
    BYTES: tl.constexpr = 4 if ACCUMULATE else out.dtype.element_ty.primitive_bitwidth // 8
    if 2 * HALF * _MMA_ROWS * BYTES <= _PIECE:
        write_tile(total, out, out_down, out_right, top, left, m, n, ACCUMULATE)
    else:
        near, far = tl.split(tl.permute(tl.reshape(total, (_MMA_ROWS, 2, HALF)), (0, 2, 1)))
        _write_in_pieces(near, out, out_down, out_right, top, left, m, n, ACCUMULATE)
        _write_in_pieces(far, out, out_down, out_right, top, left + HALF, m, n, ACCUMULATE)


@triton.jit(do_not_specialize=["tokens", "down", "runs", "run", "first_program"])
def wgrad_fp8(
    out: tl.tensor,
    out_next: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    offsets: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    tokens: tl.tensor,
    down: tl.tensor,
    runs: tl.tensor,
    run: tl.tensor,
    first_program: tl.tensor,
    SCALING: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    COMPILED: tl.constexpr,
) -> None:
    """As `wgrad`. The codes are descriptors, and so are block scales, which they see flat."""
    program = first_program + tl.program_id(0)
    group = program // (down * runs)
    tile_row, place = tile_of(program % (down * runs), down, runs)
    top, left = tile_row * (2 * _MMA_ROWS), place * run * _BLOCK
    begin, end = span_of(offsets, group, tokens, _BLOCK)
    out += group.to(tl.int64) * out_next
    tiles = tl.minimum(run, tl.cdiv(n - left, _BLOCK))
    zeros = tl.zeros((_MMA_ROWS, _BLOCK), tl.float32)
    if begin == end:
        if not ACCUMULATE:
            for half_tile in range(2 * tiles):
                y0, x0 = top + half_tile % 2 * _MMA_ROWS, left + half_tile // 2 * _BLOCK
                write_tile(zeros, out, out_down, out_right, y0, x0, m, n, False)
        return

    first, steps = begin // _BLOCK, tl.cdiv(end - begin, _BLOCK)
    upper, lower, step = zeros, zeros, 0
    for _ in tl.range(0, tiles * steps, num_stages=_STAGES):
        block, middle = first + step, top + _MMA_ROWS
        start, of_columns, of_upper, of_lower = block * _BLOCK, 1.0, 1.0, 1.0
        # Loads that follow each other share a barrier.
        y, x_upper, x_lower = b.load([left, start]), a.load([top, start]), a.load([middle, start])
        if SCALING == "block":
            of_columns = b_scales.load([block * n + left])
            of_upper = a_scales.load([block * m + top])
            of_lower = a_scales.load([block * m + middle])
        upper = _added(upper, x_upper, y, of_upper, of_columns, SCALING, COMPILED)
        lower = _added(lower, x_lower, y, of_lower, of_columns, SCALING, COMPILED)

        done = step == steps - 1
        if done:
            for half in tl.static_range(2):
                total, row = lower if half else upper, top + half * _MMA_ROWS
                if SCALING == "row":
                    total = scaled(total, a_scales, b_scales, group, row, left, m, n)
                _write_in_pieces(total, out, out_down, out_right, row, left, m, n, ACCUMULATE)
            upper, lower = zeros, zeros
        step, left = tl.where(done, 0, step + 1), tl.where(done, left + _BLOCK, left)
