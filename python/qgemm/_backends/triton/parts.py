"""Ends a scaled product whose K was split: adds its parts in order, then runs the epilogue."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import ceil_div
from qgemm._backends.reduction import Reduction
from qgemm._backends.triton.epilogue import VECTOR_STRIDES, VECTORS, finish, with_strides
from qgemm._backends.triton.launch import launch
from qgemm._backends.triton.sums import reduce
from qgemm._backends.triton.tilings import MOST_PARTS

_COLUMNS = 512  # that one program sums


def add_parts(
    out: Tensor, totals: Tensor, vectors: Sequence[Tensor | None], activation: str | None
) -> None:
    """`totals` is [parts * M, N], and `vectors` are those that `VECTORS` names."""
    m, n = out.shape
    parts, across = len(totals) // m, ceil_div(n, _COLUMNS)
    if activation is None and all(vector is None for vector in vectors):
        reduce(Reduction(out, totals.view(parts, m, n), 0))
        return
    launch(
        sum_parts,
        m * across,
        *(out, *out.stride(), totals, parts, m, n, across, *with_strides(vectors)),
        COLUMNS=_COLUMNS,
        MOST_PARTS=MOST_PARTS,
        ACTIVATION=activation,
    )


@triton.jit(
    do_not_specialize=["m", "across", "parts", "first_program", *VECTOR_STRIDES],
    do_not_specialize_on_alignment=VECTORS,
)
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
    values = finish(
        total, rows, columns, m, n, a_scales, a_scales_stride, b_scales, b_scales_stride,
        bias, bias_stride, azp_adj, azp_adj_stride, azp, azp_stride, ACTIVATION,
    )  # fmt: skip
    out_line = out + rows[:, None] * out_row_stride + columns[None, :] * out_column_stride
    tl.store(out_line, values.to(out.dtype.element_ty), mask=inside)
