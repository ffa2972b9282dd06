"""The 2:4 sparse product. Triton has no sparse instruction, so each step expands its weights.

That saves memory and its traffic, but no arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends import sparsity
from qgemm._backends.protocol import ceil_div
from qgemm._backends.triton.formats.codes import as_bytes, decode
from qgemm._backends.triton.gemm import tilings
from qgemm._backends.triton.gemm.epilogue import finish, with_strides
from qgemm._backends.triton.gemm.operands import aligned, load_codes
from qgemm._backends.triton.gemm.raster import tile_of
from qgemm._backends.triton.gemm.split_k import finish_split_k
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch

_SLAB_BYTES = tl.constexpr(sparsity.SLAB_BYTES)
_GRAIN = 32  # of K: the kept half must be a multiple of 16 before Triton widens its loads
_MOST_STAGES = 4


def sparse_mm(
    out: Tensor,
    a: Tensor,
    kept: Tensor,
    meta: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
) -> None:
    (m, k), n, device = a.shape, kept.shape[0], traits.of(a.device)
    decoding = a.itemsize == 1 and a.is_floating_point() and not device.fp8
    # The tiles of a promoted sum leave registers for the expansion. Their steps are in bytes.
    tiling, splits = tilings.choose(device, m, n, k * a.itemsize, True, decoding)
    step, width = tiling.step // a.itemsize, max(ceil_div(k, _GRAIN), 1) * _GRAIN
    # The expanded tile may pass through shared memory, where it takes the room of one stage.
    steps, stages = ceil_div(k, step), min(max(tiling.stages - 1, 1), _MOST_STAGES)
    a, kept, meta = aligned(a, width, False), aligned(kept, width // 2, False), meta.contiguous()
    if decoding:
        a, kept = as_bytes(a), as_bytes(kept)
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)

    integer, target = a.dtype == torch.int8 and not decoding, out
    if splits > 1:
        target = out.new_empty(splits * m, n, dtype=torch.int32 if integer else torch.float32)
    launch(
        sparse_gemm,
        down * across * splits,
        *(target, *target.stride(), a, a.stride(0), kept, kept.stride(0), meta, meta.shape[1]),
        *(m, n, width, width // 2, down, across, steps, ceil_div(steps, splits)),
        *((None, 0) * 3 if splits > 1 else with_strides((a_scales, b_scales, bias))),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STEP=step,
        STAGES=stages,
        WIDE=a.itemsize == 2,
        INTEGER=integer,
        DECODING=decoding,
        num_warps=tiling.warps,
        num_stages=stages,
    )
    if splits > 1:
        finish_split_k(out, target, (a_scales, b_scales, bias, None, None), None)


@triton.jit
def _expand(
    kept: tl.tensor, pairs: tl.tensor, LINES: tl.constexpr, STEP: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """[LINES, STEP] weights from the half that is kept, and a byte for each two groups."""
    bits = kept.to(tl.int16 if WIDE else tl.int8, bitcast=True)
    first, second = tl.split(tl.reshape(bits, (LINES, STEP // 4, 2)))
    pairs = pairs.to(tl.int32)
    nibbles = tl.reshape(tl.join(pairs & 15, pairs >> 4), (LINES, STEP // 4))
    low, high, zero = nibbles & 3, nibbles >> 2, tl.zeros_like(first)
    # The first value lies before the second, so each has three places that it can be in.
    at_0 = tl.where(low == 0, first, zero)
    at_1 = tl.where(low == 1, first, tl.where(high == 1, second, zero))
    at_2 = tl.where(low == 2, first, tl.where(high == 2, second, zero))
    at_3 = tl.where(high == 3, second, zero)
    weights = tl.reshape(tl.join(tl.join(at_0, at_2), tl.join(at_1, at_3)), (LINES, STEP))
    return weights.to(kept.dtype, bitcast=True)


_VECTORS = ["a_scales", "b_scales", "bias"]


@triton.jit(
    do_not_specialize=[
        *("m", "down", "across", "steps", "split_steps", "first_program"),
        *(f"{name}_stride" for name in _VECTORS),
    ],
    do_not_specialize_on_alignment=_VECTORS,
)
def sparse_gemm(
    out: tl.tensor,
    out_down: tl.tensor,
    out_right: tl.tensor,
    a: tl.tensor,
    a_down: tl.tensor,
    kept: tl.tensor,
    kept_down: tl.tensor,
    meta: tl.tensor,
    meta_rows: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    half: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    steps: tl.tensor,
    split_steps: tl.tensor,
    a_scales: tl.tensor,
    a_scales_stride: tl.tensor,
    b_scales: tl.tensor,
    b_scales_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    first_program: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE: tl.constexpr,
    INTEGER: tl.constexpr,
    DECODING: tl.constexpr,
) -> None:
    """A tile is held transposed, since the expansion leaves the weights in registers.

    Without scales, `out` is [splits * m, n] and gets each split's total as it is.
    """
    program = first_program + tl.program_id(0)
    split, tile = program // (down * across), program % (down * across)
    tile_row, tile_column = tile_of(tile, down, across)
    top, left = tile_row.to(tl.int64) * ROWS, tile_column.to(tl.int64) * COLUMNS
    rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    # The metadata is padded to whole steps, and lines past the edge repeat the last one.
    lines, places = tl.minimum(columns, n - 1)[:, None], tl.arange(0, STEP // 8)[None, :]
    slabs = (places // _SLAB_BYTES).to(tl.int64)
    meta += (slabs * meta_rows + lines) * _SLAB_BYTES + places % _SLAB_BYTES

    SUM: tl.constexpr = tl.int32 if INTEGER else tl.float32
    total, begin = tl.zeros((COLUMNS, ROWS), SUM), split * split_steps
    for step in tl.range(begin, tl.minimum(begin + split_steps, steps), num_stages=STAGES):
        x = load_codes(a, a_down, top, m, step * STEP, k, ROWS, STEP, False, True)
        start = step * (STEP // 2)
        y = load_codes(kept, kept_down, left, n, start, half, COLUMNS, STEP // 2, False, True)
        pairs = tl.load(meta + tl.cast(step, tl.int64) * (STEP // 8) * meta_rows)
        x, y = tl.trans(x), _expand(y, pairs, COLUMNS, STEP, WIDE)
        if DECODING:
            x, y = decode(x), decode(y)
        total = tl.dot(y, x, total, out_dtype=SUM)

    values = tl.trans(total)
    if a_scales is not None:
        values = finish(
            values, rows, columns, m, n, a_scales, a_scales_stride, b_scales, b_scales_stride,
            bias, bias_stride, None, 0, None, 0, None,
        )  # fmt: skip
    rows, columns = rows[:, None], columns[None, :]
    results = out + (split.to(tl.int64) * m + rows) * out_down + columns * out_right
    tl.store(results, values.to(out.dtype.element_ty), mask=(rows < m) & (columns < n))
