"""`matmul` for any pair of formats: chooses how to multiply them and a tile, and launches."""

from typing import Any

import torch
from torch import Tensor

from qgemm._backends.encodings import Operand
from qgemm._backends.protocol import ceil_div
from qgemm._backends.reduction import Reduction
from qgemm._backends.triton.formats.codes import as_bytes
from qgemm._backends.triton.gemm.mixed_kernel import decode_rows, mixed_gemm
from qgemm._backends.triton.gemm.tilings import MAX_SPLITS, Tiling
from qgemm._backends.triton.reduce.launcher import reduce
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch, zero_padded

_GRAIN = 16  # elements: the multiple that Triton needs to see in a size before it widens loads
_LEAST_PART = 512  # of K: a shorter split would not pay for the launch that sums them
_BLOCK_SCALES = 1024  # bytes of shared memory in a stage, beside the codes
_FP8 = ("e4m3", "e5m2")
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

_FEW_TOKENS = Tiling(16, 64, warps=4, stages=4, swapped=True)
_SOME_TOKENS = Tiling(64, 64, warps=4, stages=4, step=64, swapped=True)
_MANY_TOKENS = Tiling(128, 128, warps=8, stages=4, step=64)
_WIDE = Tiling(128, 256, warps=8, stages=3, step=64)  # for sides that need no decoding
_MANY_LINES = 512  # of one side: each line of the other is then worth decoding once, into memory
_DECODED_TILE = (8, 512)  # lines and values


def matmul(
    out: Tensor, a: Operand, b: Operand, k: int, bias: Tensor | None, accumulate: bool
) -> None:
    (m, n), device = out.shape, traits.of(out.device)
    multiplied = _multiplied_as(a, b, device)
    tiling, splits = plan(device, m, n, k)
    if multiplied in _HALVES and k and min(m, n) >= _MANY_LINES:
        a, b = (decoded(side, k, multiplied, device) for side in (a, b))
        if (
            _suits_wide_tiles(device, m, n)
            and a.element == b.element
            and "block" not in (a.scaling, b.scaling)
        ):
            tiling = _WIDE
    if multiplied in ("fp8", "int8"):
        # FP8 sums hold two tiles. Halved, two programs share a processor and take turns.
        tiling = tiling._replace(rows=min(tiling.rows, 64), warps=4, step=128)
    if multiplied == "int8":
        splits = 1  # they are summed as floats, which would not be exact
    down, across = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    steps, stages = ceil_div(k, tiling.step), _stages(tiling, a, b, multiplied, device)
    target = out.new_empty(splits * m, n, dtype=torch.float32) if splits > 1 else out
    launch(
        mixed_gemm,
        down * across * splits,
        *(target, *target.stride(), *_arguments(a, k, device), *_arguments(b, k, device)),
        *((bias, bias.stride(0)) if bias is not None else (None, 0)),
        *((out, *out.stride()) if accumulate else (None, 0, 0)),
        *(m, n, k, down, across, ceil_div(steps, splits)),
        A_ELEMENT=a.element,
        A_SCALING=a.scaling,
        B_ELEMENT=b.element,
        B_SCALING=b.scaling,
        MULTIPLIED=multiplied,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        STEP=tiling.step,
        STAGES=stages,
        # Hopper takes only its left operand from registers, which is where decoding leaves one.
        SWAPPED=tiling.swapped or (a.element in _HALVES and b.element not in _HALVES),
        num_warps=tiling.warps,
        num_stages=stages,
    )
    if splits > 1:
        reduce(Reduction(out, target.view(splits, m, n), 0))


def plan(device: traits.Traits, m: int, n: int, k: int) -> tuple[Tiling, int]:
    """The largest tile that still fills the device, and the splits of K that a small one needs."""

    def tiles(tiling: Tiling) -> int:
        return ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)

    fits = _MANY_TOKENS.rows * _MANY_TOKENS.columns <= device.largest_tile
    if fits and m > _SOME_TOKENS.rows and tiles(_MANY_TOKENS) >= device.processors:
        return _MANY_TOKENS, 1
    tiling = _FEW_TOKENS if m <= _FEW_TOKENS.rows else _SOME_TOKENS
    # Decoding is slow to wait for, so each processor gets several programs.
    return tiling, max(min(4 * device.processors // tiles(tiling), k // _LEAST_PART, MAX_SPLITS), 1)


def _suits_wide_tiles(device: traits.Traits, m: int, n: int) -> bool:
    area, stage = _WIDE.rows * _WIDE.columns, 2 * _WIDE.step * (_WIDE.rows + _WIDE.columns)
    roomy = area <= device.largest_tile and _WIDE.stages * stage < device.shared_memory
    return roomy and m * n >= 2 * device.processors * area


def decoded(side: Operand, k: int, multiplied: str, device: traits.Traits) -> Operand:
    """`side` in 16 bits. MX scales join its values, and others stay as they are."""
    if side.element in _HALVES:
        return side
    count, (lines, step) = len(side.data), _DECODED_TILE
    values = side.data.new_empty((count, k + -k % _GRAIN), dtype=_HALVES[multiplied])
    across = ceil_div(values.shape[1], step)
    launch(
        decode_rows,
        ceil_div(count, lines) * across,
        *(values, values.shape[1], *_arguments(side, k, device), count, k, across),
        ELEMENT=side.element,
        SCALING="mx" if side.scaling == "mx" else None,
        MULTIPLIED=multiplied,
        LINES=lines,
        STEP=step,
    )
    if side.scaling == "mx":
        return Operand(values, multiplied)
    return side._replace(data=values, element=multiplied)


def _multiplied_as(a: Operand, b: Operand, device: traits.Traits) -> str:
    """The narrowest type that the tensor cores take and that holds both sides."""
    if "mx" in (a.scaling, b.scaling) or "bfloat16" in (a.element, b.element):
        return "bfloat16"
    if a.element == b.element == "int8":
        return "int8"
    return "fp8" if device.fp8 and a.element in _FP8 and b.element in _FP8 else "float16"


def _stages(tiling: Tiling, a: Operand, b: Operand, multiplied: str, device: traits.Traits) -> int:
    """As many as fit beside the decoded tiles, which may pass through shared memory too."""
    stage, room = _BLOCK_SCALES, device.shared_memory
    for side, lines in ((a, tiling.rows), (b, tiling.columns)):
        size = lines * tiling.step * side.data.itemsize
        stage += size
        if multiplied not in ("fp8", side.element):
            room -= 2 * size  # codes widen to 16 bits, and float16 splits in two
    return max(min(room // stage, tiling.stages), 1)


def _arguments(side: Operand, k: int, device: traits.Traits) -> tuple[Any, ...]:
    data = _padded(side.data, has_spare_nibble=side.element == "e2m1" and k % 2 == 1)
    if side.element in _FP8 and not device.fp8:
        data = as_bytes(data)
    strides = (0, 0) if side.scales is None else side.scales.stride()
    return data, data.stride(0), data.shape[1], side.scales, *strides, side.sharing


def _padded(data: Tensor, has_spare_nibble: bool) -> Tensor:
    """`data`, or a copy padded with zeros, whose lines suit the widest loads."""
    length, (stride, unit) = data.shape[1], data.stride()
    aligned = unit == 1 and (stride | length | data.data_ptr()) % _GRAIN == 0
    if aligned and length and not has_spare_nibble:
        return data
    copy = zero_padded(data, max(ceil_div(length, _GRAIN), 1) * _GRAIN)
    if has_spare_nibble:
        copy[:, length - 1].bitwise_and_(0x0F)
    return copy
