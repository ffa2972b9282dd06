"""Quantizers that write a stack of matrices along its rows, and perhaps along its columns too."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.encodings import MX_ELEMENTS, PACKED_E2M1, Coded
from qgemm._backends.protocol import Tile
from qgemm._backends.reference.codes import e2m1_codes, hifloat8_codes, mx_divide
from qgemm._backends.reference.quantizers import find_tensor_scale, quantize_tiles
from qgemm._backends.reference.strips import strips
from qgemm._backends.rule import ScaleRule

_FP8_NAN = 0x7F


def quantize_mx(x: Tensor, rows: Coded, columns: Coded | None, round_up: bool) -> None:
    _trace.kernel("torch ops: each block's exponent, then divide and round")
    element = MX_ELEMENTS[rows.codes.dtype]
    for lines, codes, scales in _each_way(x, rows, columns):
        for strip in strips(*lines.shape):
            scaled = mx_divide(lines[strip].float(), scales[strip], element, round_up)
            scaled = scaled.clamp(-element.largest, element.largest)
            if codes.dtype == PACKED_E2M1:
                codes[strip] = e2m1_codes(scaled)
            else:
                codes[strip] = scaled
                codes[strip].view(torch.uint8).masked_fill_(scaled.isnan(), _FP8_NAN)


def quantize_hifloat8(x: Tensor, rows: Coded, columns: Coded | None, rule: ScaleRule) -> None:
    lines, codes, scale = x.flatten(0, 1), rows.codes.flatten(0, 1), rows.scales.view(1)
    find_tensor_scale(scale, lines, rule)
    _trace.kernel("torch ops: divide, and search for the nearest code")
    for strip in strips(*lines.shape):
        codes[strip] = hifloat8_codes(lines[strip].float() / scale)
    if columns is not None:
        columns.scales.copy_(rows.scales)
        columns.codes.copy_(rows.codes.mT)


def quantize_blocks(x: Tensor, rows: Coded, columns: Coded, tile: Tile, rule: ScaleRule) -> None:
    for index, matrix in enumerate(x):
        quantize_tiles(rows.codes[index], rows.scales[index], matrix, tile, rule, None, None)
        quantize_tiles(
            columns.codes[index], columns.scales[index], matrix.t(), tile, rule, None, None
        )


def _each_way(x: Tensor, rows: Coded, columns: Coded | None) -> Iterator[list[Tensor]]:
    """The values, codes and scales of each output, as matrices."""
    for stack, coded in ((x, rows), (x.mT, columns)):
        if coded is not None:
            yield [tensor.flatten(0, 1) for tensor in (stack, *coded)]
