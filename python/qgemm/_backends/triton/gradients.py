"""The grouped products of training, in every format: groups along the rows, and along K.

The tensor cores take FP8 codes as they are. Other codes are decoded once, to bfloat16, which holds
them exactly: with training's many rows, each would otherwise be decoded once for every tile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qgemm._backends.encodings import Operand
from qgemm._backends.protocol import BLOCK, ceil_div
from qgemm._backends.token_blocks import block_length, padded_length
from qgemm._backends.triton import schedule, traits
from qgemm._backends.triton.edges import group_edges
from qgemm._backends.triton.gradient_kernels import decode_lines, float_product, group_sums
from qgemm._backends.triton.grouped import grouped_mm
from qgemm._backends.triton.launch import INTERPRETED, launch
from qgemm._backends.triton.mixed import matmul

_FP8 = ("e4m3", "e5m2")
_ROOMY = 200 * 1024  # bytes of shared memory
_ALIGNMENT = 16  # bytes, of a descriptor's rows
_DECODED = {"LINES": 16, "LENGTH": 256}
_FLOAT_TILE = 64


class _Tiling(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    slabs: int = 1  # of `rows` each, which take turns with one tile of the step's products
    regs: int | None = None


_SMALL = _Tiling(64, 64, 32, warps=4, stages=3)
_HALVES = _Tiling(128, 128, 64, warps=4, stages=3)
_CODES = _Tiling(64, 128, BLOCK, warps=4, stages=3)
_SHORT_CODES = _Tiling(64, 128, BLOCK, warps=4, stages=3, slabs=2)
_LONG_CODES = _Tiling(128, 128, BLOCK, warps=8, stages=4, slabs=2)
_LONG = 16 * BLOCK  # tokens in a group, from which a tile's start and end matter little


def grouped_matmul(
    out: Tensor, a: Operand, b: Operand, k: int, ends: Tensor, bias: Tensor | None
) -> None:
    (m, n), count = out.shape, len(ends)
    tokens, weights = (side.data if side.scales is None else _decoded(side, k) for side in (a, b))
    weights = weights.view(count, n, k) if weights.dim() == 2 else weights
    if tokens.dtype != torch.float32:
        scales: Any = (None, None)
        if a.scales is not None and b.scales is not None and a.scaling == "line":
            scales = a.scales[:, 0], b.scales.view(count, n)
        grouped_mm(out, tokens, weights.mT, *scales, ends, bias)
        return
    table = schedule.from_ends(ends, m, _FLOAT_TILE, rest=True).table
    across = ceil_div(n, _FLOAT_TILE)
    launch(
        float_product,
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
    described = as_codes and device.descriptors and all(_suits_descriptor(s.data) for s in (a, b))
    if ends is None and a.scales is not None and not described:
        matmul(out[0], a, b, tokens, None, accumulate)
        return
    padding = 0 if ends is None or a.scales is None else block_length(a.scaling)
    length = padded_length(a.scaling, tokens, count) if padding else tokens
    tiling = _tiling(device, a, as_codes, described, tokens // count, min(m, n))
    scaling = None if a.scaling == "mx" else a.scaling

    def arguments(side: Operand, lines: int) -> tuple[Any, ...]:
        data = side.data if as_codes or side.scales is None else _decoded(side, length)
        scales = side.scales.t().contiguous() if scaling and side.scales is not None else None
        if not described:
            return data, *data.stride(), scales
        from triton.tools.tensor_descriptor import TensorDescriptor  # older releases lack it

        if scales is not None and scaling == "block":
            scales = TensorDescriptor.from_tensor(scales.view(-1), [lines])
        return TensorDescriptor.from_tensor(data, [lines, tiling.step]), 0, 0, scales

    down, across = (
        ceil_div(m, tiling.rows * (1 + (tiling.slabs == 2))),
        ceil_div(n, tiling.columns * (1 + (tiling.slabs == 3))),
    )
    launch(
        group_sums,
        count * down * across,
        *(out, *out.stride(), *arguments(a, tiling.rows), *arguments(b, tiling.columns)),
        *(None if ends is None else group_edges(ends, tokens), m, n, tokens, down, across),
        PADDING=padding,
        SCALING=scaling,
        ACCUMULATE=accumulate,
        DESCRIBED=described,
        ROWS=tiling.rows,
        SLABS=tiling.slabs,
        COLUMNS=tiling.columns,
        STEP=tiling.step,
        STAGES=tiling.stages,
        PIN=not INTERPRETED,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.regs,
    )


def _tiling(
    device: traits.Traits, a: Operand, as_codes: bool, described: bool, tokens: int, lines: int
) -> _Tiling:
    roomy = device.shared_memory >= _ROOMY
    if as_codes:
        return (
            _CODES
            if not (described and roomy)
            else _LONG_CODES
            if tokens >= _LONG
            else _SHORT_CODES
        )
    plain_sums = a.element != "float32" and a.scaling != "block"
    return _HALVES if roomy and plain_sums and lines > _SMALL.rows else _SMALL


def _suits_descriptor(codes: Tensor) -> bool:
    """Each line must start on 16 bytes, as must each block's scales."""
    (stride, unit), (lines, length) = codes.stride(), codes.shape
    aligned = (stride | codes.data_ptr() | 4 * lines) % _ALIGNMENT == 0
    return unit == 1 and stride >= length and aligned


def _decoded(side: Operand, length: int) -> Tensor:
    """The codes' values, times their scales if those are MX's."""
    values = side.data.new_empty((len(side.data), length), dtype=torch.bfloat16)
    codes = side.data.contiguous().view(torch.int8 if side.element == "e5m2" else torch.uint8)
    scales = side.scales.contiguous() if side.scales is not None and side.scaling == "mx" else None
    across = ceil_div(length, _DECODED["LENGTH"])
    launch(
        decode_lines,
        ceil_div(len(values), _DECODED["LINES"]) * across,
        *(values, codes, scales, len(values), length, codes.shape[1], across),
        ELEMENT=side.element,
        **_DECODED,
    )
    return values
