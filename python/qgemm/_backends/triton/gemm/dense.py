"""Scaled products. A program computes a tile of the output, over all of K or over a split of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import ALIGNMENT, BLOCK, ceil_div
from qgemm._backends.triton.formats.codes import as_bytes, decode
from qgemm._backends.triton.gemm import tilings
from qgemm._backends.triton.gemm.epilogue import VECTOR_STRIDES, VECTORS, finish, with_strides
from qgemm._backends.triton.gemm.operands import aligned, load_codes, operand
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.split_k import finish_split_k
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch

_BLOCK = tl.constexpr(BLOCK)


def scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    azp_adj: Tensor | None,
    azp: Tensor | None,
    activation: str | None,
    fast_accum: bool,
) -> None:
    summing = "integer" if a.dtype == torch.int8 else "plain" if fast_accum else "promoted"
    _multiply(out, a, b, summing, (a_scales, b_scales, bias, azp_adj, azp), activation)


def block_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
) -> None:
    blocks = (a_scales, *a_scales.stride(), b_scales, *b_scales.t().stride())
    _multiply(out, a, b, "block_scaled", (None, None, bias, None, None), activation, blocks)


def _multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    summing: str,
    vectors: tuple[Tensor | None, ...],
    activation: str | None,
    blocks: tuple[object, ...] = (None, 0, 0) * 2,
) -> None:
    """`vectors` are those of `finish`. `blocks` is each operand's scales, stride and step."""
    (m, k), n, device = a.shape, b.shape[1], traits.of(a.device)
    decoding = summing != "integer" and not device.fp8
    promoted = summing in ("promoted", "block_scaled")
    tiling, splits = tilings.choose(device, m, n, k, promoted, decoding)
    described = tiling.described and k > 0 and max(m, n) < 2**31
    steps, width = ceil_div(k, tiling.step), max(ceil_div(k, ALIGNMENT), 1) * ALIGNMENT
    a, weight = aligned(a, width, described), aligned(b.t(), width, described)
    if decoding:
        a, weight = as_bytes(a), as_bytes(weight)
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)

    split = splits > 1
    target = out
    if split:
        dtype = torch.int32 if summing == "integer" else torch.float32
        target = out.new_empty(splits * m, n, dtype=dtype)
    launch(
        dense_gemm,
        down * across * splits,
        *(target, *target.stride()),
        *operand(a, tiling.rows, tiling.step, described),
        *operand(weight, tiling.columns, tiling.step, described),
        *(m, n, width, down, across, steps, ceil_div(steps, splits)),
        *blocks,
        *((None, 0) * len(vectors) if split else with_strides(vectors)),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STEP=tiling.step,
        STAGES=tiling.stages,
        SWAPPED=tiling.swapped,
        DESCRIBED=described,
        RAGGED=width % tiling.step != 0 and not described,
        SPLIT=split,
        SUMMING=summing,
        DECODING=decoding,
        ACTIVATION=None if split else activation,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if split:
        finish_split_k(out, target, vectors, activation)


# Only what decides the width of the main loads and stores is specialised, and M never is.
@triton.jit(
    do_not_specialize=[
        *("m", "across", "first_program", *VECTOR_STRIDES, "down", "steps", "split_steps"),
        *("a_blocks_stride", "a_blocks_step", "b_blocks_stride", "b_blocks_step"),
    ],
    do_not_specialize_on_alignment=[*VECTORS, "a_blocks", "b_blocks"],
)
def dense_gemm(
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    a: tl.tensor,
    a_stride: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    split_steps: tl.tensor,
    a_blocks: tl.tensor,
    a_blocks_stride: tl.tensor,
    a_blocks_step: tl.tensor,
    b_blocks: tl.tensor,
    b_blocks_stride: tl.tensor,
    b_blocks_step: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    azp_adj: tl.tensor,
    azp_adj_stride: tl.tensor,
    azp: tl.tensor,
    azp_stride: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SWAPPED: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RAGGED: tl.constexpr,
    SPLIT: tl.constexpr,
    SUMMING: tl.constexpr,
    DECODING: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A `stride` leads to the next row or column, and a `step` to the next 128 of K.

    SUMMING is how a step's product joins the total:

        integer, plain  in the tensor cores
        promoted        in float32
        block_scaled    in float32, times the scales in `a_blocks` and `b_blocks`

    With SPLIT, `out` is [splits * M, N] and gets each split's total as it is.
    """
    program = first_program + tl.program_id(0)
    split, begin, end = 0, 0, steps
    if SPLIT:
        split, program = program // (down * across), program % (down * across)
        begin = split * split_steps
        end = tl.minimum(begin + split_steps, steps)
    tile_row, tile_column = tile_of(program, down, across)
    top, left = tile_row.to(tl.int64) * ROWS, tile_column.to(tl.int64) * COLUMNS
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    if SUMMING == "block_scaled":
        # COLUMNS divides 128, so the tile lies in one block of b. Its scale is loaded as a vector
        # like a's, so that both are fetched ahead with the codes.
        a_blocks += tl.minimum(rows, m - 1) * a_blocks_stride
        b_blocks += left // _BLOCK * b_blocks_stride + tl.zeros((ROWS,), tl.int64)

    SUM: tl.constexpr = tl.int32 if SUMMING == "integer" else tl.float32
    total = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), SUM)
    for step in tl.range(begin, end, num_stages=STAGES):
        x = load_codes(a, a_stride, top, m, step * STEP, k, ROWS, STEP, DESCRIBED, RAGGED)
        y = load_codes(b, b_stride, left, n, step * STEP, k, COLUMNS, STEP, DESCRIBED, RAGGED)
        if SWAPPED:
            x, y = y, x
        y = tl.trans(y)
        if DECODING:
            x, y = decode(x), decode(y)
        if SUMMING == "block_scaled":
            block = tl.cast(step, tl.int64)
            scales = tl.load(a_blocks + block * a_blocks_step)
            scales *= tl.load(b_blocks + block * b_blocks_step)
            total += tl.dot(x, y) * (scales[None, :] if SWAPPED else scales[:, None])
        elif SUMMING == "promoted":
            # Without the limit, the compiler folds this addition back into the dot.
            total += tl.dot(x, y, max_num_imprecise_acc=STEP)
        else:
            total = tl.dot(x, y, total, out_dtype=SUM)
    if SWAPPED:
        total = tl.trans(total)

    inside = (rows[:, None] < m) & (columns[None, :] < n)
    if SPLIT:
        rows += split * m
    else:
        total = finish(
            total, rows, columns, m, n, a_scales, a_scales_stride, b_scales, b_scales_stride,
            bias, bias_stride, azp_adj, azp_adj_stride, azp, azp_stride, ACTIVATION,
        )  # fmt: skip
    out_tile = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(out_tile, total.to(out.dtype.element_ty), mask=inside)
