"""Scaled products: one kernel, in which a program computes a tile of the output."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import BLOCK, ceil_div
from qgemm._backends.triton import traits
from qgemm._backends.triton.codes import decode
from qgemm._backends.triton.epilogue import activate, load_vector
from qgemm._backends.triton.launch import adjacent_columns, launch

_STEP = tl.constexpr(BLOCK)  # of K, so that a step has one block scale or one promotion
_GROUP = tl.constexpr(8)  # rows of tiles that run together and share columns of b in L2


class _Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# Each fits the 99 KiB of shared memory that a block has on sm_86 and sm_89.
_FEW_ROWS = _Tiling(32, 64, warps=4, stages=4)
_MANY_ROWS = _Tiling(128, 128, warps=8, stages=3)
# Decoded operands take twice the room, and AMD's cards have 64 KiB.
_MANY_DECODED_ROWS = _Tiling(64, 64, warps=4, stages=3)
_FEW = 64  # the largest M that takes _FEW_ROWS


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
    scales = (*_vector(a_scales), 0, *_vector(b_scales), 0)
    summing = "plain" if fast_accum or a.dtype == torch.int8 else "promoted"
    _multiply(out, a, b, scales, (bias, azp_adj, azp), activation, summing)


def block_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    activation: str | None,
) -> None:
    scales = (a_scales, *a_scales.stride(), b_scales, *b_scales.t().stride())
    _multiply(out, a, b, scales, (bias, None, None), activation, "block_scaled")


def _vector(vector: Tensor | None) -> tuple[Tensor | None, int]:
    """A vector and its stride, which is 0 if one element serves every index."""
    return vector, 0 if vector is None or len(vector) == 1 else vector.stride(0)


def _decodable(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) if codes.dtype == torch.float8_e4m3fn else codes


def _multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    scales: tuple[object, ...],
    vectors: tuple[Tensor | None, ...],
    activation: str | None,
    summing: str,
) -> None:
    """`scales` is each operand's scales, stride and step; `vectors` is bias, azp_adj and azp."""
    (m, k), n = a.shape, b.shape[1]
    # 8-bit tensor cores read both operands along K.
    a, weight = adjacent_columns(a), adjacent_columns(b.t())
    decoding = a.dtype != torch.int8 and not traits.of(a.device).fp8
    if decoding:
        a, weight = _decodable(a), _decodable(weight)
    tiling = _FEW_ROWS if m <= _FEW else _MANY_DECODED_ROWS if decoding else _MANY_ROWS
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    launch(
        product,
        down * across,
        *(out, *out.stride(), a, a.stride(0), weight, weight.stride(0)),
        *(m, n, k, down, across, ceil_div(k, BLOCK)),
        *scales,
        *(argument for vector in vectors for argument in _vector(vector)),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        SUMMING=summing,
        DECODING=decoding,
        ACTIVATION=activation,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit
def _grouped_tile(
    program: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile. Programs walk down _GROUP rows of tiles before they move across."""
    top = program // (_GROUP * across) * _GROUP
    height = tl.minimum(down - top, _GROUP)
    within = program - top * across
    return top + within % height, within // height


# Only what decides the width of the main loads and stores is specialised, and M never is.
@triton.jit(
    do_not_specialize=[
        *("m", "down", "across", "steps", "first_program"),
        *("a_scales", "a_scales_stride", "a_scales_step"),
        *("b_scales", "b_scales_stride", "b_scales_step"),
        *("bias_stride", "azp_adj_stride", "azp_stride"),
    ],
    do_not_specialize_on_alignment=["bias", "azp_adj", "azp"],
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
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    a_scales_step: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    b_scales_step: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    azp_adj: tl.tensor,
    azp_adj_stride: tl.tensor,
    azp: tl.tensor,
    azp_stride: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUMMING: tl.constexpr,
    DECODING: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A `stride` leads to the next row or column, and a `step` to the next 128 of K.

    SUMMING is how a step's product joins the total:

        plain         in the tensor cores
        promoted      in float32
        block_scaled  in float32, times the block's scales
    """
    tile_row, tile_column = _grouped_tile(first_program + tl.program_id(0), down, across)
    rows = tile_row.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tile_column.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = rows[:, None] < m, columns[None, :] < n
    inner = tl.arange(0, _STEP)
    a_tile = a + rows[:, None] * a_stride + inner[None, :]
    b_tile = b + columns[None, :] * b_stride + inner[:, None]

    SUM: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((ROWS, COLUMNS), SUM)
    for step in range(steps):
        left = k - step * _STEP
        a_codes = tl.load(a_tile, mask=in_rows & (inner[None, :] < left), other=0.0)
        b_codes = tl.load(b_tile, mask=in_columns & (inner[:, None] < left), other=0.0)
        a_tile += _STEP
        b_tile += _STEP
        if DECODING:
            a_codes, b_codes = decode(a_codes), decode(b_codes)
        if SUMMING == "plain":
            total = tl.dot(a_codes, b_codes, total, out_dtype=SUM)
        elif SUMMING == "promoted":
            # Without the limit, the compiler folds this addition back into the dot.
            total += tl.dot(a_codes, b_codes, max_num_imprecise_acc=_STEP)
        else:
            # COLUMNS divides 128, so the tile lies in one block of b.
            b_scale = tl.load(
                b_scales + (tile_column.to(tl.int64) * COLUMNS // _STEP) * b_scales_stride
            )
            scales = load_vector(a_scales, a_scales_stride, rows, m) * b_scale
            total += tl.dot(a_codes, b_codes) * scales[:, None]
            a_scales += a_scales_step
            b_scales += b_scales_step

    if azp_adj is not None:
        correction = load_vector(azp_adj, azp_adj_stride, columns, n)[None, :]
        if azp is not None:
            correction = correction * load_vector(azp, azp_stride, rows, m)[:, None]
        total -= correction
    values = total.to(tl.float32)
    if SUMMING != "block_scaled":
        values *= load_vector(b_scales, b_scales_stride, columns, n)[None, :]
        values *= load_vector(a_scales, a_scales_stride, rows, m)[:, None]
    if bias is not None:
        values += load_vector(bias, bias_stride, columns, n).to(tl.float32)[None, :]
    values = activate(values, ACTIVATION)
    out_tile = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(out_tile, values.to(out.dtype.element_ty), mask=in_rows & in_columns)
