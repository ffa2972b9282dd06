"""Scaled products. A program computes a tile of the output, over all of K or over a part of it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import BLOCK, ceil_div
from qgemm._backends.reduction import Reduction
from qgemm._backends.triton import tilings, traits
from qgemm._backends.triton.codes import as_bytes, decode
from qgemm._backends.triton.epilogue import activate, load_vector
from qgemm._backends.triton.launch import launch, zero_padded
from qgemm._backends.triton.raster import tile_of
from qgemm._backends.triton.sums import reduce

_BLOCK = tl.constexpr(BLOCK)
_ALIGNMENT = 16  # bytes: of the widest load, and of a descriptor's rows
_SUMMED_COLUMNS = 512  # by one program of `sum_parts`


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


def _vector(vector: Tensor | None) -> tuple[Tensor | None, int]:
    """A vector and its stride, which is 0 if one element serves every index."""
    return vector, 0 if vector is None or len(vector) == 1 else vector.stride(0)


def _aligned(codes: Tensor, width: int, described: bool) -> Tensor:
    """`codes` [lines, K], or a copy padded with zeros to `width`, for loads of 16 bytes along K.

    Loads of single bytes would cost far more than the copy. Only a descriptor can stop within 16.
    """
    k, (stride, unit) = codes.shape[1], codes.stride()
    apart = unit == 1 and k <= stride < 2**40 and (stride | codes.data_ptr()) % _ALIGNMENT == 0
    return codes if apart and (k == width or described) else zero_padded(codes, width)


def _operand(codes: Tensor, lines: int, step: int, described: bool) -> tuple[Any, int]:
    """What `_load_codes` reads, and its stride."""
    if not described:
        return codes, codes.stride(0)
    from triton.tools.tensor_descriptor import TensorDescriptor  # older releases lack it

    return TensorDescriptor.from_tensor(codes, [lines, step]), 0


def _multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    summing: str,
    vectors: tuple[Tensor | None, ...],
    activation: str | None,
    blocks: tuple[object, ...] = (None, 0, 0) * 2,
) -> None:
    """`vectors` are those of `_finish`. `blocks` is each operand's scales, stride and step."""
    (m, k), n, device = a.shape, b.shape[1], traits.of(a.device)
    decoding = summing != "integer" and not device.fp8
    promoted = summing in ("promoted", "block_scaled")
    tiling, parts = tilings.choose(device, m, n, k, promoted, decoding)
    described = tiling.described and k > 0 and max(m, n) < 2**31
    steps, width = ceil_div(k, tiling.step), max(ceil_div(k, _ALIGNMENT), 1) * _ALIGNMENT
    a, weight = _aligned(a, width, described), _aligned(b.t(), width, described)
    if decoding:
        a, weight = as_bytes(a), as_bytes(weight)
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    epilogue = [argument for vector in vectors for argument in _vector(vector)]

    split = parts > 1
    target = out
    if split:
        dtype = torch.int32 if summing == "integer" else torch.float32
        target = out.new_empty(parts * m, n, dtype=dtype)
    launch(
        product,
        down * across * parts,
        *(target, *target.stride()),
        *_operand(a, tiling.rows, tiling.step, described),
        *_operand(weight, tiling.columns, tiling.step, described),
        *(m, n, width, down, across, steps, ceil_div(steps, parts)),
        *blocks,
        *((None, 0) * len(vectors) if split else epilogue),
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
    if split and activation is None and all(vector is None for vector in vectors):
        reduce(Reduction(out, target.view(parts, m, n), 0))
    elif split:
        across = ceil_div(n, _SUMMED_COLUMNS)
        launch(
            sum_parts,
            m * across,
            *(out, *out.stride(), target, parts, m, n, across, *epilogue),
            COLUMNS=_SUMMED_COLUMNS,
            MOST_PARTS=tilings.MOST_PARTS,
            ACTIVATION=activation,
        )


@triton.jit
def _load_codes(
    codes: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
    DESCRIBED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[LINES, STEP] codes from line `first` and from `start` of K, with zeros past the edges."""
    if DESCRIBED:
        tile = codes.load([first.to(tl.int32), start])
    else:
        lines, inner = first + tl.arange(0, LINES)[:, None], tl.arange(0, STEP)[None, :]
        inside = lines < size
        if RAGGED:
            inside = inside & (inner < k - start)
        tile = tl.load(codes + lines * stride + inner + start, mask=inside, other=0.0)
    return tile


@triton.jit
def _finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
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
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """The epilogue. Any vector may be None, but the two scales only together."""
    if azp_adj is not None:
        correction = load_vector(azp_adj, azp_adj_stride, columns, n)[None, :]
        if azp is not None:
            correction = correction * load_vector(azp, azp_stride, rows, m)[:, None]
        total -= correction
    values = total.to(tl.float32)
    if a_scales is not None:
        values *= load_vector(b_scales, b_scales_stride, columns, n)[None, :]
        values *= load_vector(a_scales, a_scales_stride, rows, m)[:, None]
    if bias is not None:
        values += load_vector(bias, bias_stride, columns, n).to(tl.float32)[None, :]
    return activate(values, ACTIVATION)


# Only what decides the width of the main loads and stores is specialised, and M never is.
_VECTORS = ["a_scales", "b_scales", "bias", "azp_adj", "azp"]
_UNSPECIALISED = ["m", "across", "first_program", *(f"{name}_stride" for name in _VECTORS)]


@triton.jit(
    do_not_specialize=[
        *(*_UNSPECIALISED, "down", "steps", "part_steps"),
        *("a_blocks_stride", "a_blocks_step", "b_blocks_stride", "b_blocks_step"),
    ],
    do_not_specialize_on_alignment=[*_VECTORS, "a_blocks", "b_blocks"],
)
def product(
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
    part_steps: tl.tensor,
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

    With SPLIT, `out` is [parts * M, N] and gets each part's total as it is.
    """
    program = first_program + tl.program_id(0)
    part, begin, end = 0, 0, steps
    if SPLIT:
        part, program = program // (down * across), program % (down * across)
        begin = part * part_steps
        end = tl.minimum(begin + part_steps, steps)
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
        x = _load_codes(a, a_stride, top, m, step * STEP, k, ROWS, STEP, DESCRIBED, RAGGED)
        y = _load_codes(b, b_stride, left, n, step * STEP, k, COLUMNS, STEP, DESCRIBED, RAGGED)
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
        rows += part * m
    else:
        total = _finish(
            total, rows, columns, m, n, a_scales, a_scales_stride, b_scales, b_scales_stride,
            bias, bias_stride, azp_adj, azp_adj_stride, azp, azp_stride, ACTIVATION,
        )  # fmt: skip
    out_tile = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(out_tile, total.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "parts"], do_not_specialize_on_alignment=_VECTORS)
def sum_parts(
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
    totals: tl.tensor,
    parts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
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
    COLUMNS: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Add the parts in order, where `reduce` cannot: as int32, or with vectors to apply after."""
    program = first_program + tl.program_id(0)
    rows = (program // across).to(tl.int64) + tl.arange(0, 1)
    columns = (program % across) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    inside = columns[None, :] < n
    total = tl.zeros((1, COLUMNS), totals.dtype.element_ty)
    for part in tl.static_range(MOST_PARTS):  # unrolled, so that the loads overlap
        line = totals + (rows[:, None] + m * part) * n
        total += tl.load(line + columns[None, :], mask=inside & (parts > part), other=0)
    values = _finish(
        total, rows, columns, m, n, a_scales, a_scales_stride, b_scales, b_scales_stride,
        bias, bias_stride, azp_adj, azp_adj_stride, azp, azp_stride, ACTIVATION,
    )  # fmt: skip
    out_line = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(out_line, values.to(out.dtype.element_ty), mask=inside)
