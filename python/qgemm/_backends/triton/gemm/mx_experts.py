"""The MoE layer's two products for MXFP4 experts, which are decoded in registers."""

import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.protocol import Projection, ceil_div
from qgemm._backends.triton.gemm.epilogue import gated
from qgemm._backends.triton.gemm.mixed_kernel import add_product, load_mx_scales, load_values
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.schedule import SLOT, Schedule
from qgemm._backends.triton.runtime.launch import adjacent_columns, launch

_COLUMNS = 64  # rows of weights in a tile


def multiply(
    out: Tensor,
    a: Tensor,
    projection: Projection,
    tiles: Schedule,
    gather: Tensor | None,
    topk: int,
    scatter: Tensor | None,
    activation: str | None,
) -> None:
    """As `grouped.multiply`, for a contiguous `out`."""
    weight, scales, bias = projection
    assert scales is not None
    a, weight = adjacent_columns(a), weight if weight.stride(2) == 1 else weight.contiguous()
    slots, n = len(tiles.table), out.shape[1]
    across = ceil_div(n, _COLUMNS // 2 if activation else _COLUMNS)
    launch(
        mx_experts_product,
        slots * across,
        *(out, a, a.stride(0), weight, *weight.stride()[:2], weight.shape[2]),
        *(scales, *scales.stride(), bias, *((0, 0) if bias is None else bias.stride())),
        *(n, a.shape[1], tiles.table, slots, across, gather, topk, scatter),
        ROWS=tiles.rows,
        COLUMNS=_COLUMNS,
        STEP=128 if tiles.rows <= 32 else 64,
        ACTIVATION=activation,
        num_warps=4,
        num_stages=3,
    )


@triton.jit(
    do_not_specialize=[
        *("scales_group", "scales_down", "scales_right", "bias_group", "bias_stride"),
        *("slots", "across", "topk", "first_program"),
    ],
    do_not_specialize_on_alignment=["scales", "bias", "gather", "scatter"],
)
def mx_experts_product(
    out: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    b: tl.tensor,
    b_group: tl.tensor,
    b_down: tl.tensor,
    b_width: tl.tensor,
    scales: tl.tensor,
    scales_group: tl.tensor,
    scales_down: tl.tensor,
    scales_right: tl.tensor,
    bias: tl.tensor,
    bias_group: tl.tensor,
    bias_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    across: tl.tensor,
    gather: tl.tensor,
    topk: tl.tensor,
    scatter: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """With an ACTIVATION, `b` has 2n rows, and a tile takes gate and up rows in turn."""
    slot, place = tile_of(first_program + tl.program_id(0), slots, across)
    tile = table + slot.to(tl.int64) * SLOT
    expert, start, end = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if start >= end:
        return

    # Lines past an edge repeat the last one, so that only K needs a mask.
    places = start + tl.arange(0, ROWS)
    sources = tl.minimum(places, end - 1).to(tl.int64)
    targets = sources if scatter is None else tl.load(scatter + sources).to(tl.int64)
    if gather is not None:
        sources = (tl.load(gather + sources) // topk).to(tl.int64)
    PAIR: tl.constexpr = 1 if ACTIVATION is None else 2
    left, lines = place.to(tl.int64) * (COLUMNS // PAIR), tl.arange(0, COLUMNS)
    channels = tl.minimum(left + lines // PAIR, n - 1) + lines % PAIR * n
    a_starts, b_starts = a + sources * a_down, b + expert * b_group + channels * b_down
    scales += expert * scales_group + channels * scales_down

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    coming = load_mx_scales(scales, scales_right, 0, k, "mx", STEP)
    for step in range(tl.cdiv(k, STEP)):
        present = coming
        coming = load_mx_scales(scales, scales_right, step + 1, k, "mx", STEP)
        x = load_values(a_starts, k, None, step, "bfloat16", None, "bfloat16", ROWS, STEP)
        y = load_values(b_starts, b_width, present, step, "e2m1", "mx", "bfloat16", COLUMNS, STEP)
        total = add_product(y, x, total)

    values = tl.trans(total)
    if bias is not None:
        values += tl.load(bias + expert * bias_group + channels * bias_stride).to(tl.float32)[
            None, :
        ]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(values, (ROWS, COLUMNS // 2, 2)))
        values = gated(gate, up, ACTIVATION)
    columns = left + tl.arange(0, COLUMNS // PAIR)[None, :]
    inside = (places < end)[:, None] & (columns < n)
    tl.store(out + targets[:, None] * n + columns, values.to(out.dtype.element_ty), mask=inside)
