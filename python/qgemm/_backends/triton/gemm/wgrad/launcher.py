"""Launches weight gradients: GEMMs whose groups lie along K, which counts tokens.

The tensor cores take FP8 codes as they are. Other codes are decoded once, to bfloat16, which holds
them exactly: with training's many rows, each would otherwise be decoded once for every tile.
"""

from typing import Any

from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import dense, operands
from qgemm._backends.triton.gemm.tilings import ROOMY, Tiling
from qgemm._backends.triton.gemm.wgrad.group_offsets import group_offsets
from qgemm._backends.triton.gemm.wgrad.kernel import wgrad
from qgemm._backends.triton.gemm.wgrad.wgrad_fp8 import MMA_ROWS, STAGES, wgrad_fp8
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import INTERPRETED, descriptor, has_aligned_rows, launch
from qgemm._core.epilogue import Epilogue
from qgemm._core.formats import BLOCK, E4M3, Format
from qgemm._core.groups import block_length, padded_length
from qgemm._core.operand import Operand
from qgemm._core.problems import Gemm
from qgemm._core.sizes import ceil_div

_SMALL = Tiling(64, 64, warps=4, stages=3, step=32)
_HALVES = Tiling(128, 128, warps=4, stages=3, step=64)
_CODES = Tiling(64, 128, warps=4, stages=3)
# On an H100, runs of tiles took an eighth off groups of 512 tokens, and nothing off one of 8192.
_LONGEST_RUN, _SHORT_GROUP = 4, 2048
_LEAST_PROGRAMS = 8  # for each processor, so that the last wave matters little


def run(problem: Gemm) -> None:
    out, a, b, epilogue, groups, _ = problem
    (count, m, n), tokens, device = out.shape, a.k, traits.of(out.device)
    accumulate, scaling = epilogue.residual is not None, _scaling(a.format)
    mma = formats.mma_type(a.format, b.format, device.fp8)
    roomy = device.shared_memory >= ROOMY
    # Each block's float32 scales must start on 16 bytes too.
    described = device.descriptors and (m | n) % 4 == 0
    fast = mma is E4M3 and roomy and described and all(map(has_aligned_rows, (a.data, b.data)))
    # Only the dense GEMM splits a long K among processors that would be idle.
    fills = 2 * ceil_div(m, BLOCK) * ceil_div(n, BLOCK) >= device.processors
    if groups.offsets is None and a.scales is not None and not (fast and fills):
        dense.run(Gemm(out[0], a, b, Epilogue(residual=out[0] if accumulate else None)))
        return
    offsets = None if groups.offsets is None else group_offsets(groups.offsets, tokens)
    if fast:
        _run_fp8(out, a, b, offsets, accumulate)
        return
    large = roomy and mma.bits <= 16 and scaling != "block" and min(m, n) > _SMALL.rows
    tiling = _CODES if mma is E4M3 else _HALVES if large else _SMALL

    def arguments(operand: Operand) -> tuple[Any, ...]:
        data = operand.data
        if operand.scales is not None and mma is not E4M3:
            padded = operand._replace(k=padded_length(operand.format, tokens, count))
            data = operands.decoded(padded, formats.BFLOAT16).data
        return data, *data.stride(), _scale_rows(operand, count)

    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    launch(
        wgrad,
        count * down * across,
        *(out, *out.stride(), *arguments(a), *arguments(b), offsets, m, n, tokens, down, across),
        PADDING=0 if a.scales is None else block_length(a.format),
        SCALING=scaling,
        ACCUMULATE=accumulate,
        **tiling.sizes(),
    )


def _run_fp8(out: Tensor, a: Operand, b: Operand, offsets: Tensor | None, accumulate: bool) -> None:
    count, m, n = out.shape

    def arguments(operand: Operand, rows: int) -> tuple[Any, ...]:
        scales = _scale_rows(operand, count)
        if scales is not None and operand.format.block is not None:
            scales = descriptor(scales.view(-1), rows)
        return descriptor(operand.data, rows, BLOCK), scales

    down, across, run = ceil_div(m, 2 * MMA_ROWS), ceil_div(n, BLOCK), 1
    if a.k < count * _SHORT_GROUP:
        spare = count * down * across // (_LEAST_PROGRAMS * traits.of(out.device).processors)
        run = max(min(spare, _LONGEST_RUN), 1)
    runs = ceil_div(across, run)
    launch(
        wgrad_fp8,
        count * down * runs,
        *(out, *out.stride(), *arguments(a, MMA_ROWS), *arguments(b, BLOCK)),
        *(offsets, m, n, a.k, down, runs, run),
        SCALING=_scaling(a.format),
        ACCUMULATE=accumulate,
        COMPILED=not INTERPRETED,
        num_warps=4,
        num_stages=STAGES,
    )


def _scaling(format: Format) -> str | None:
    """Where the kernel applies the scales: after each "block", or to each "row" at the end."""
    if format.granularity is None or formats.folds_scales(format):
        return None
    return "row" if format.block is None else "block"


def _scale_rows(operand: Operand, count: int) -> Tensor | None:
    """Float32 scales, with a contiguous row for each block or each of `count` groups."""
    scales = operand.scales
    if scales is None or formats.folds_scales(operand.format):
        return None
    return (
        scales.t() if scales.dim() == 2 else scales.expand(count, len(operand.data))
    ).contiguous()
