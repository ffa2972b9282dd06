"""Ends a GEMM whose K was split: adds the splits' accumulators in order, then runs the epilogue."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.gemm.epilogue import VECTOR_STRIDES, VECTORS, epilogue, store_tile
from qgemm._backends.triton.gemm.tilings import MAX_SPLITS
from qgemm._backends.triton.reduce.launcher import reduce
from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.problems import Reduce
from qgemm._core.sizes import ceil_div

_COLUMNS = tl.constexpr(512)  # that one program sums
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)


def finish_split_k(out: Tensor, totals: Tensor, inputs: list[Any], activation: str | None) -> None:
    """`totals` is [splits * M, N], and `inputs` are the epilogue's, from `a_scales` on."""
    m, n = out.shape
    splits, across = len(totals) // m, ceil_div(n, _COLUMNS.value)
    if activation is None and all(each is None for each in inputs):
        reduce(Reduce(out, totals.view(splits, m, n), 0))
        return
    arguments = out, *out.stride(), totals, splits, m, n, across, *inputs
    launch(reduce_splits, m * across, *arguments, ACTIVATION=activation)


@triton.jit(
    do_not_specialize=["m", "across", "splits", "first_program", *VECTOR_STRIDES],
    do_not_specialize_on_alignment=VECTORS,
)
def reduce_splits(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    totals: tl.tensor,
    splits: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    across: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    column_sums: tl.tensor,
    column_sums_stride: tl.tensor,
    zero_points: tl.tensor,
    zero_points_stride: tl.tensor,
    residual: tl.tensor,
    residual_down: tl.tensor,
    residual_right: tl.tensor,
    first_program: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    program = first_program + tl.program_id(0)
    rows = (program // across).to(tl.int64) + tl.arange(0, 1)
    columns = (program % across) * _COLUMNS + tl.arange(0, _COLUMNS).to(tl.int64)
    in_rows, in_columns = tl.full((1,), True, tl.int1), columns < n
    total = tl.zeros((1, _COLUMNS), totals.dtype.element_ty)
    for split in tl.static_range(_MAX_SPLITS):  # unrolled, so that the loads overlap
        addresses = totals + (rows[:, None] + m * split) * n + columns[None, :]
        total += tl.load(addresses, mask=in_columns[None, :] & (splits > split), other=0)
    values = epilogue(
        total, rows, columns, in_rows, in_columns,
        a_scales, a_scales_stride, b_scales, b_scales_stride, bias, bias_stride,
        column_sums, column_sums_stride, zero_points, zero_points_stride,
        residual, residual_down, residual_right, ACTIVATION=ACTIVATION,
    )  # fmt: skip
    store_tile(values, rows, columns, in_rows, in_columns, out, out_down, out_right)
