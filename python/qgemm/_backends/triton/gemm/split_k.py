"""Ends a scaled product whose K was split: adds its splits in order, then runs the epilogue."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import ceil_div
from qgemm._backends.reduction import Reduction
from qgemm._backends.triton.gemm.epilogue import VECTOR_STRIDES, VECTORS, finish, with_strides
from qgemm._backends.triton.gemm.tilings import MAX_SPLITS
from qgemm._backends.triton.reduce.launcher import reduce
from qgemm._backends.triton.runtime.launch import launch

_COLUMNS = 512  # that one program sums


def finish_split_k(
    out: Tensor, totals: Tensor, vectors: Sequence[Tensor | None], activation: str | None
) -> None:
    """`totals` is [splits * M, N], and `vectors` are those that `VECTORS` names."""
    m, n = out.shape
    splits, across = len(totals) // m, ceil_div(n, _COLUMNS)
    if activation is None and all(vector is None for vector in vectors):
        reduce(Reduction(out, totals.view(splits, m, n), 0))
        return
    launch(
        reduce_splits,
        m * across,
        *(out, *out.stride(), totals, splits, m, n, across, *with_strides(vectors)),
        COLUMNS=_COLUMNS,
        MAX_SPLITS=MAX_SPLITS,
        ACTIVATION=activation,
    )


@triton.jit(
    do_not_specialize=["m", "across", "splits", "first_program", *VECTOR_STRIDES],
    do_not_specialize_on_alignment=VECTORS,
)
def reduce_splits(
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_column_stride: tl.tensor,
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
    azp_adj: tl.tensor,
    azp_adj_stride: tl.tensor,
    azp: tl.tensor,
    azp_stride: tl.tensor,
    first_program: tl.tensor,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Add the splits in order, where `reduce` cannot: as int32, or with vectors to apply after."""
    program = first_program + tl.program_id(0)
    rows = (program // across).to(tl.int64) + tl.arange(0, 1)
    columns = (program % across) * COLUMNS + tl.arange(0, COLUMNS).to(tl.int64)
    inside = columns[None, :] < n
    total = tl.zeros((1, COLUMNS), totals.dtype.element_ty)
    for split in tl.static_range(MAX_SPLITS):  # unrolled, so that the loads overlap
        line = totals + (rows[:, None] + m * split) * n
        total += tl.load(line + columns[None, :], mask=inside & (splits > split), other=0)
    values = finish(
        total, rows, columns, m, n, a_scales, a_scales_stride, b_scales, b_scales_stride,
        bias, bias_stride, azp_adj, azp_adj_stride, azp, azp_stride, ACTIVATION,
    )  # fmt: skip
    out_line = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(out_line, values.to(out.dtype.element_ty), mask=inside)
