"""Launches a batch of GEMMs, whose rows may be masked, in the tiles of the grouped GEMM."""

import functools
from typing import Any

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm import grouped, operands
from qgemm._backends.triton.gemm.dense_kernel import batched_gemm
from qgemm._backends.triton.gemm.epilogue import epilogue_inputs, storable, with_strides
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.formats import BLOCK, E4M3, Format
from qgemm._core.problems import Gemm, is_w8a8
from qgemm._core.sizes import ceil_div

# The rows that a tile is chosen for, at most, if masks may leave it nearly empty or if a promoted
# sum or a residual needs registers for a second one.
_FEW_ROWS = 64
_WAVES = 8  # of programs, past which masked groups get no more lanes


def run(problem: Gemm) -> None:
    out, a, b, epilogue, groups, fast_accum = problem
    (count, m, n), device, masked = out.shape, traits.of(out.device), groups.counts is not None
    promoted = not fast_accum and formats.mma_type(a.format, b.format, device.fp8) is E4M3
    # `tile_rows` leaves room for groups of twice the mean size.
    few = masked or promoted or epilogue.residual is not None
    usual = ceil_div(min(m, _FEW_ROWS) if few else m, 2)
    rows = grouped.tile_rows(usual, 1, a.format, b)

    b = operands.zero_points_in_blocks(b)
    tokens = a.data if a.data.stride(2) == 1 else a.data.contiguous()
    # 8-bit tensor cores read along K.
    weights = b.data if b.data.stride(2) == 1 or b.data.itemsize > 1 else b.data.contiguous()
    tokens, weights = (formats.loadable(each, device.fp8) for each in (tokens, weights))
    lanes = ceil_div(m, rows)
    constants = _constants(
        a.format, b.format, (count, n, a.k), rows, 1 if masked else lanes, promoted, device
    )
    in_a_lane = count * ceil_div(n, constants["COLUMNS"])
    if masked:
        lanes = min(lanes, ceil_div(_WAVES * device.processors, in_a_lane))
    out, fraction_bits = storable(out, device)
    launch(
        batched_gemm,
        lanes * in_a_lane,
        *(out, *out.stride(), m, n, a.k, lanes, *with_strides(groups.counts)),
        *(tokens, *tokens.stride()[:2], weights, *weights.stride(), weights.shape[2]),
        *operands.block_scales(a, device.fp8, rank=3)[:4],
        *operands.block_scales(b, device.fp8, rank=3),
        *epilogue_inputs(a, b, epilogue, batch=True),
        **constants,
        ACTIVATION=epilogue.activation,
        FRACTION_BITS=fraction_bits,
    )


@functools.lru_cache(maxsize=4096)
def _constants(
    a: Format,
    b: Format,
    shape: tuple[int, int, int],
    rows: int,
    down: int,
    promoted: bool,
    device: traits.Traits,
) -> dict[str, Any]:
    """For weights of `shape`, each of which meets about `down` tiles of so many `rows`."""
    tiling = grouped.choose_tiling(a, b, shape, rows, shape[0] * down, device)
    if promoted:
        tiling = tiling._replace(step=min(tiling.step, BLOCK))
    in_one_block = a.block is not None and is_w8a8(a, b) and b.block_rows % tiling.columns == 0
    return tiling.constants(device, shape[2], a, b, promoted) | {"IN_ONE_BLOCK": in_one_block}
