"""Operands as the dense kernel reads them, and decoded once into memory where that pays."""

import dataclasses
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton import formats
from qgemm._backends.triton.gemm.mainloop import decode_tile, load_blocks, load_codes
from qgemm._backends.triton.runtime import traits
from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.formats import PLAIN, Element, Format
from qgemm._core.operand import Operand
from qgemm._core.sizes import ceil_div

GRAIN = 16  # elements: the multiple that Triton must see in a size before it widens loads
_GRAIN = tl.constexpr(GRAIN)
LONGEST_BLOCK = 2**30
_DECODED_TILE = {"ROWS": 8, "STEP": 512}


def padded(operand: Operand, described: bool, fp8: bool) -> Tensor:
    """The codes, or a copy of them, in rows that start on GRAIN and end in zeros at a multiple.

    Narrow loads would cost far more than the copy. Only a descriptor can stop short of GRAIN.
    """
    codes, element = operand.data, operand.format.element
    width, (stride, unit) = codes.shape[1], codes.stride()
    spare_bits = -operand.k * element.bits % 8  # past K, in the last byte
    apart = unit == 1 and 0 < width <= stride < 2**40 and (stride | codes.data_ptr()) % GRAIN == 0
    if spare_bits or not (apart and (described or width % GRAIN == 0)):
        bits = codes.view(torch.int8 if codes.itemsize == 1 else torch.int16)
        copy = bits.new_empty(len(bits), max(ceil_div(width, GRAIN), 1) * GRAIN)
        copy[:, :width].copy_(bits)
        copy[:, width:].zero_()
        if spare_bits:
            copy[:, width - 1].bitwise_and_(0xFF >> spare_bits)
        codes = copy.view(codes.dtype)
    return codes if fp8 else formats.loadable(codes, fp8)


@triton.jit
def padded_width(k: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return tl.cdiv(k, _GRAIN * PACKING) * _GRAIN


def block_scales(operand: Operand, fp8: bool, rank: int = 2) -> tuple[Any, ...]:
    """The scales that the mainloop applies, their `rank` strides, and zero points with the same."""
    scales, zero_points = operand.scales, operand.zero_points
    if scales is None or operand.format.block is None:
        return (None,) * (rank + 2)
    if zero_points is not None and zero_points.stride() != scales.stride():
        scales, zero_points = scales.contiguous(), zero_points.contiguous()
    if scales.is_floating_point():
        scales = formats.loadable(scales, fp8)
    return scales, *scales.stride(), zero_points


def zero_points_in_blocks(operand: Operand) -> Operand:
    """The mainloop subtracts zero points, so a whole row's are those of one long block."""
    if operand.zero_points is None or operand.format.block is not None:
        return operand
    assert operand.scales is not None
    scales, zero_points = (
        part.expand(operand.data.shape[:-1])[..., None]
        for part in (operand.scales, operand.zero_points)
    )
    format = operand.format.with_block((1, LONGEST_BLOCK))
    return operand._replace(format=format, scales=scales, zero_points=zero_points)


def decoded(operand: Operand, mma: Element, roomy: bool = False) -> Operand:
    """`operand` in the 16-bit type `mma`, and if `roomy` divided by its `formats.headroom`.

    Scales that do not join its values stay as they are.
    """
    if not formats.needs_decoding(operand.format, mma):
        return operand
    operand = zero_points_in_blocks(operand)
    format, data, k = operand.format, operand.data, operand.k
    folds, fp8 = formats.folds_scales(format), traits.of(data.device).fp8
    values = data.new_empty((*data.shape[:-1], k + -k % GRAIN), dtype=mma.dtype)
    scales, zero_points = (
        part.flatten(0, -2) if part is not None and (folds or format.zero_points) else None
        for part in (operand.scales, operand.zero_points)
    )
    matrix = Operand(format, data.flatten(0, -2), scales, k, zero_points)
    codes, across = padded(matrix, False, fp8), ceil_div(k, _DECODED_TILE["STEP"])
    launch(
        decode_rows,
        ceil_div(len(codes), _DECODED_TILE["ROWS"]) * across,
        *(values, codes, codes.stride(0), *block_scales(matrix, fp8), len(codes), k, across),
        MMA=mma.name,
        DECODER=formats.decoder(format, mma, roomy=roomy),
        **_DECODED_TILE,
    )
    if folds:
        return Operand(PLAIN[mma.dtype], values, None, k, global_scale=operand.global_scale)
    return operand._replace(format=_with_element(format, mma), data=values, zero_points=None)


@functools.cache
def _with_element(format: Format, element: Element) -> Format:
    return dataclasses.replace(format, element=element, zero_points=False)


@triton.jit(
    do_not_specialize=["blocks_down", "blocks_right", "count", "k", "across", "first_program"],
    do_not_specialize_on_alignment=["blocks", "zero_points"],
)
def decode_rows(
    out: tl.tensor,
    codes: tl.tensor,
    codes_down: tl.tensor,
    blocks: tl.tensor,
    blocks_down: tl.tensor,
    blocks_right: tl.tensor,
    zero_points: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    across: tl.tensor,
    first_program: tl.tensor,
    MMA: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    DECODER: tl.constexpr,
) -> None:
    """Writes `count` rows as the mainloop would multiply them."""
    program = first_program + tl.program_id(0)
    step, rows = program % across, (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    offsets = 0
    if blocks is not None:
        offsets = tl.minimum(rows, count - 1) // DECODER.value.block_rows * blocks_down
    PACKING: tl.constexpr = DECODER.value.packing
    FOLDS: tl.constexpr = DECODER.value.decode_scales is not None
    ZEROS: tl.constexpr = zero_points is not None
    scales = load_blocks(blocks, offsets, blocks_right, k, step, FOLDS, DECODER, STEP)
    zeros = load_blocks(zero_points, offsets, blocks_right, k, step, ZEROS, DECODER, STEP)
    codes, inside, width = codes + rows * codes_down, rows < count, padded_width(k, PACKING)
    tile = load_codes(codes, None, inside, 1, width, step, STEP // PACKING, True)
    tile = decode_tile(tile, scales, zeros if ZEROS else None, DECODER, MMA)
    places, length = step * STEP + tl.arange(0, STEP)[None, :], padded_width(k, 1)
    if ZEROS:  # the padding's code is 0, but its value is not
        tile = tl.where(places < k, tile, 0.0).to(tile.dtype)
    tl.store(out + rows[:, None] * length + places, tile, mask=inside[:, None] & (places < length))
