"""The groups of `cutlass_moe_mm` whose strides, which only the device knows, are not the usual.

Loads by such strides cannot be wide, so the grouped kernel never sees these groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm.epilogue import epilogue, stacked, store_tile, with_strides
from qgemm._backends.triton.gemm.mainloop import mainloop
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.problems import Gemm

_TILE = tl.constexpr(64)
_WAVES = 4  # of programs, which the groups share equally


def run(problem: Gemm) -> Tensor:
    """Multiply those groups, and return the problem sizes of the rest."""
    out, a, b, _, groups, _ = problem
    starts, sizes, device = groups.offsets, groups.problem_sizes, traits.of(out.device)
    assert sizes is not None and groups.strides is not None
    rest, count = torch.empty(sizes.shape, dtype=sizes.dtype, device=sizes.device), len(sizes)
    shares = max(_WAVES * device.processors // count, 1)
    mma = formats.mma_type(a.format, b.format, device.fp8)
    launch(
        strided_gemm,
        count * shares,
        *(out, *(formats.loadable(each.data, device.fp8) for each in (a, b)), *out.shape, a.k),
        *(rest, sizes, *sizes.stride(), *with_strides(starts, *groups.strides, a.scales)),
        *(*stacked(b.scales), count, shares),
        MMA=mma.name,
        A=formats.decoder(a.format, mma),
        B=formats.decoder(b.format, mma),
    )
    return rest


@triton.jit
def _rows_within(room: tl.tensor, stride: tl.tensor, most: tl.tensor) -> tl.tensor:
    """How many rows start at most `room` elements after the first, up to `most`."""
    rows = tl.where(stride > 0, room // tl.maximum(stride, 1) + 1, tl.where(stride == 0, most, 1))
    return tl.where(room < 0, 0, tl.minimum(rows, most))


_VECTORS = ["starts", "a_strides", "b_strides", "out_strides", "a_scales", "b_scales"]


@triton.jit(
    do_not_specialize=[
        *("m", "n", "k", "sizes_down", "sizes_right", "b_scales_next", "count", "shares"),
        *(f"{name}_stride" for name in _VECTORS),
        "first_program",
    ],
    do_not_specialize_on_alignment=["out", "a", "b", "sizes", *_VECTORS],
)
def strided_gemm(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    rest: tl.tensor,
    sizes: tl.tensor,
    sizes_down: tl.tensor,
    sizes_right: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    a_strides: tl.tensor,
    a_strides_stride: tl.tensor,
    b_strides: tl.tensor,
    b_strides_stride: tl.tensor,
    out_strides: tl.tensor,
    out_strides_stride: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_next: tl.tensor,
    b_scales_stride: tl.tensor,
    count: tl.tensor,
    shares: tl.tensor,
    first_program: tl.tensor,
    MMA: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """`shares` programs take turns at a group's tiles. No row leaves its tensor."""
    program = first_program + tl.program_id(0)
    group, share = (program // shares).to(tl.int64), program % shares
    first = tl.load(sizes + group * sizes_down)
    second = tl.load(sizes + group * sizes_down + sizes_right)
    a_down = tl.load(a_strides + group * a_strides_stride).to(tl.int64)
    b_down = tl.load(b_strides + group * b_strides_stride).to(tl.int64)
    out_down = tl.load(out_strides + group * out_strides_stride).to(tl.int64)
    usual = (a_down == k) & (b_down == k) & (out_down == n)
    if share == 0:
        tl.store(rest + 3 * group, tl.where(usual, first, 0))
        tl.store(rest + 3 * group + 1, tl.where(usual, second, 0))
    if usual:
        return

    start = tl.minimum(tl.maximum(tl.load(starts + group * starts_stride).to(tl.int64), 0), m)
    size = tl.minimum(tl.maximum(first.to(tl.int64) + second - n, 0), m - start)
    size = _rows_within((m - start - 1) * k, tl.where(k > 0, a_down, 0), size)
    size = _rows_within((m - start - 1) * n, out_down, size)
    channels = _rows_within(((count - group) * n - 1) * k, b_down, n.to(tl.int64))
    across = tl.cdiv(n, _TILE)
    for tile in range(share, tl.cdiv(size, _TILE).to(tl.int32) * across, shares):
        rows = tl.cast(tile // across, tl.int64) * _TILE + tl.arange(0, _TILE)
        columns = tl.cast(tile % across, tl.int64) * _TILE + tl.arange(0, _TILE)
        in_rows, in_columns = rows < size, columns < n
        total = mainloop(
            a + start * k + rows * a_down, None, in_rows, k, None, 0, None,
            b + group * n * k + columns * b_down, None, columns < channels, k, None, 0, None,
            0, tl.cdiv(k, _TILE), k, _TILE, _TILE, _TILE, 1, False, True, MMA, 1, A, B,
        )  # fmt: skip
        values = epilogue(
            total, start + rows, columns, in_rows, in_columns,
            a_scales, a_scales_stride, b_scales + group * b_scales_next, b_scales_stride,
        )  # fmt: skip
        store_tile(values, rows, columns, in_rows, in_columns, out + start * n, out_down, 1)
