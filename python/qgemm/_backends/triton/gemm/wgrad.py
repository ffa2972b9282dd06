"""The grouped products of training, in every format: groups along the rows, and along K.

The tensor cores take FP8 codes as they are. Other codes are decoded once, to bfloat16, which holds
them exactly: with training's many rows, each would otherwise be decoded once for every tile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._backends.encodings import Operand
from qgemm._backends.protocol import ALIGNMENT, BLOCK, ceil_div
from qgemm._backends.token_blocks import block_length, padded_length
from qgemm._backends.triton.gemm import schedule
from qgemm._backends.triton.gemm.group_offsets import group_offsets
from qgemm._backends.triton.gemm.grouped import grouped_mm
from qgemm._backends.triton.gemm.mixed import decoded, matmul
from qgemm._backends.triton.gemm.wgrad_fp8 import SLAB, STAGES, wgrad_fp8
from qgemm._backends.triton.gemm.wgrad_kernels import grouped_gemm_fp32, wgrad
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import INTERPRETED, launch

_FP8 = ("e4m3", "e5m2")
_ROOMY = 200 * 1024  # bytes of shared memory
_FLOAT_TILE = 64


class _Tiling(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int


_SMALL = _Tiling(64, 64, 32, warps=4, stages=3)
_HALVES = _Tiling(128, 128, 64, warps=4, stages=3)
_CODES = _Tiling(64, 128, BLOCK, warps=4, stages=3)
# On an H100, runs of tiles took an eighth off groups of 512 tokens, and nothing off one of 8192.
_LONGEST_RUN, _SHORT_GROUP = 4, 2048
_LEAST_PROGRAMS = 8  # for each processor, so that the last wave matters little


def grouped_matmul(
    out: Tensor, a: Operand, b: Operand, k: int, ends: Tensor, bias: Tensor | None
) -> None:
    (m, n), count = out.shape, len(ends)
    tokens, weights = (side.data if side.scales is None else _decoded(side, k) for side in (a, b))
    weights = weights.view(count, n, k) if weights.dim() == 2 else weights
    if tokens.dtype != torch.float32:
        a_scales = b_scales = None
        if a.scales is not None and b.scales is not None and a.scaling == "line":
            a_scales, b_scales = a.scales[:, 0], b.scales.view(count, n)
        grouped_mm(out, tokens, weights.mT, a_scales, b_scales, ends, bias)
        return
    table = schedule.from_ends(ends, m, _FLOAT_TILE, rest=True).table
    across = ceil_div(n, _FLOAT_TILE)
    launch(
        grouped_gemm_fp32,
        len(table) * across,
        *(out, *out.stride(), tokens, *tokens.stride(), weights, *weights.stride()),
        *((None, 0, 0) if bias is None else (bias, *bias.stride())),
        *(table, n, k, across),
        TILE=_FLOAT_TILE,
    )


def grouped_gradient(
    out: Tensor, a: Operand, b: Operand, tokens: int, ends: Tensor | None, accumulate: bool
) -> None:
    (count, m, n), device = out.shape, traits.of(out.device)
    as_codes = a.element in _FP8 and a.scaling != "mx" and device.fp8
    roomy = device.shared_memory >= _ROOMY
    offsets = None if ends is None else group_offsets(ends, tokens)
    described = device.descriptors and all(_suits_descriptor(side.data) for side in (a, b))
    fast = as_codes and roomy and described
    # Only `matmul` splits a long sum among processors that would be idle.
    fills = 2 * ceil_div(m, BLOCK) * ceil_div(n, BLOCK) >= device.processors
    if ends is None and a.scales is not None and not (fast and fills):
        matmul(out[0], a, b, tokens, None, accumulate)
        return
    if fast:
        _fp8_gradient(out, a, b, tokens, offsets, accumulate)
        return
    large = roomy and a.element != "float32" and a.scaling != "block" and min(m, n) > _SMALL.rows
    tiling = _CODES if as_codes else _HALVES if large else _SMALL

    def arguments(side: Operand) -> tuple[Any, ...]:
        data = side.data
        if side.scales is not None and not as_codes:
            data = _decoded(side, padded_length(side.scaling, tokens, count))
        return data, *data.stride(), _scale_rows(side)

    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    launch(
        wgrad,
        count * down * across,
        *(out, *out.stride(), *arguments(a), *arguments(b), offsets, m, n, tokens, down, across),
        PADDING=0 if a.scales is None else block_length(a.scaling),
        SCALING=None if a.scaling == "mx" else a.scaling,
        ACCUMULATE=accumulate,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _fp8_gradient(
    out: Tensor, a: Operand, b: Operand, tokens: int, offsets: Tensor | None, accumulate: bool
) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor  # older releases lack it

    def arguments(side: Operand, lines: int) -> tuple[Any, ...]:
        scales: Any = _scale_rows(side)
        if side.scaling == "block":
            scales = TensorDescriptor.from_tensor(scales.view(-1), [lines])
        return TensorDescriptor.from_tensor(side.data, [lines, BLOCK]), scales

    count, m, n = out.shape
    down, across, run = ceil_div(m, 2 * SLAB), ceil_div(n, BLOCK), 1
    if tokens < count * _SHORT_GROUP:
        spare = count * down * across // (_LEAST_PROGRAMS * traits.of(out.device).processors)
        run = max(min(spare, _LONGEST_RUN), 1)
    runs = ceil_div(across, run)
    launch(
        wgrad_fp8,
        count * down * runs,
        *(out, *out.stride(), *arguments(a, SLAB), *arguments(b, BLOCK)),
        *(offsets, m, n, tokens, down, runs, run),
        SCALING=a.scaling,
        ACCUMULATE=accumulate,
        COMPILED=not INTERPRETED,
        num_warps=4,
        num_stages=STAGES,
    )


def _scale_rows(side: Operand) -> Tensor | None:
    """Float32 scales, with a contiguous row for each block or each group."""
    return None if side.scales is None or side.scaling == "mx" else side.scales.t().contiguous()


def _suits_descriptor(codes: Tensor) -> bool:
    """Each line must start on 16 bytes, as must each block's scales."""
    (stride, unit), (lines, length) = codes.stride(), codes.shape
    aligned = (stride | codes.data_ptr() | 4 * lines) % ALIGNMENT == 0
    return unit == 1 and stride >= length and aligned


def _decoded(side: Operand, length: int) -> Tensor:
    """The codes' values, times their scales if those are MX's."""
    return decoded(side, length, "bfloat16", traits.of(side.data.device)).data[:, :length]
