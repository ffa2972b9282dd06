"""Launches the dense GEMM, for any pair of formats."""

import functools
from typing import Any

import torch

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import operands, tilings
from qgemm._backends.triton.gemm.dense_kernel import dense_gemm
from qgemm._backends.triton.gemm.epilogue import epilogue_inputs, storable
from qgemm._backends.triton.gemm.split_k import finish_split_k
from qgemm._backends.triton.runtime import dependent_launch, traits
from qgemm._backends.triton.runtime.launch import descriptor, launch
from qgemm._core import invariance
from qgemm._core.formats import BLOCK, E4M3, INT8, Format
from qgemm._core.problems import Gemm, is_w8a8
from qgemm._core.sizes import ceil_div

_MANY_ROWS = 512  # of one operand: each row of the other is then worth decoding once, into memory


def run(problem: Gemm) -> None:
    out, a, b, epilogue, _, fast_accum = problem
    (m, n), k, device = out.shape, a.k, traits.of(out.device)
    mma = formats.mma_type(a.format, b.format, device.fp8)
    # The tensor cores keep few bits of an FP8 sum.
    promoted, planned = mma is E4M3, invariance.planned(m)
    headroom = formats.headroom(a.format, mma) * formats.headroom(b.format, mma)
    if b.meta is not None:
        tiling, splits = tilings.for_sparse(device, planned, n, k, a.format)
        promoted = promoted and not fast_accum
    elif is_w8a8(a.format, b.format) and b.zero_points is None:
        promoted = mma is not INT8 and (a.format.block is not None or not fast_accum)
        sums: tilings.Sum = "integer" if mma is INT8 else "fast"
        if promoted or epilogue.residual is not None:  # which is a second tile too
            sums = "blocks" if a.format.block and k > 0 else "promoted"
        tiling, splits = tilings.choose(device, planned, n, k, sums, mma.bits > 8)
    else:
        b = operands.zero_points_in_blocks(b)
        if a.zero_points is not None and epilogue.column_sums is None:
            a = operands.decoded(a, mma, roomy=True)
        if predecoded := mma.bits == 16 and k > 0 and min(planned, n) >= _MANY_ROWS:
            a, b = (operands.decoded(each, mma, roomy=True) for each in (a, b))
        tiling, splits = tilings.for_mixed(
            device, planned, n, k, a.format, b.format, mma, predecoded
        )
    if invariance.is_on():  # the splits' workspace would grow with M
        splits = 1

    described = tiling.described and k > 0
    width = BLOCK if tiling.paired else tiling.step
    sources: list[Any] = []
    for operand, rows in ((a, tiling.rows), (b, tiling.columns)):
        codes = operands.padded(operand, described, device.fp8)
        sources += (descriptor(codes, rows, width), None) if described else (codes, codes.stride(0))
    inputs = epilogue_inputs(a, b, epilogue)
    out, fraction_bits = storable(out, device)
    target, split_steps, activation = out, None, epilogue.activation
    if splits > 1:
        target = out.new_empty(splits * m, n, dtype=torch.int32 if mma is INT8 else torch.float32)
        split_steps, activation = ceil_div(k, tiling.step * splits), None
    launch(
        dense_gemm,
        ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns) * splits,
        *(target, *target.stride(), m, n, k, split_steps, *sources),
        *operands.block_scales(a, device.fp8)[:3],
        *operands.block_scales(b, device.fp8),
        *((None, None) if b.meta is None else (b.meta.contiguous(), b.meta.shape[1])),
        *(inputs if splits == 1 else (None,) * len(inputs)),
        **_constants(tiling, device, k, a.format, b.format, promoted, splits, activation),
        HEADROOM=headroom,
        FRACTION_BITS=fraction_bits,
    )
    if splits > 1:
        finish_split_k(out, target, inputs, epilogue.activation, headroom, fraction_bits)


@functools.lru_cache(maxsize=4096)
def _constants(
    tiling: tilings.Tiling,
    device: traits.Traits,
    k: int,
    a: Format,
    b: Format,
    promoted: bool,
    splits: int,
    activation: str | None,
) -> dict[str, Any]:
    own = {"STAGES": tiling.stages, "ACTIVATION": activation, **dependent_launch.options(device)}
    return tiling.constants(device, k, a, b, promoted, splits) | own
