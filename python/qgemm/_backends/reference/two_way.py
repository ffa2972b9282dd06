"""Quantizers that write a stack of matrices along its rows, and perhaps along its columns too."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qgemm import _trace
from qgemm._backends.encodings import MX_ELEMENTS, PACKED_E2M1, Coded
from qgemm._backends.protocol import Tile
from qgemm._backends.reference.codes import e2m1_codes, hifloat8_codes, mx_divide
from qgemm._backends.reference.gradients import token_spans
from qgemm._backends.reference.quantizers import find_tensor_scale, quantize_tiles
from qgemm._backends.reference.strips import strips
from qgemm._backends.rule import ScaleRule
from qgemm._backends.token_blocks import HADAMARD, HADAMARD_SIGNS, block_length, padded_length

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


def quantize_blocks(
    x: Tensor, rows: Coded, columns: Coded | None, tile: Tile, rule: ScaleRule
) -> None:
    for index, matrix in enumerate(x):
        for lines, coded in ((matrix, rows), (matrix.t(), columns)):
            if coded is not None:
                quantize_tiles(
                    coded.codes[index], coded.scales[index], lines, tile, rule, None, None
                )


def quantize_lines(x: Tensor, rows: Coded, columns: Coded, rule: ScaleRule) -> None:
    for lines, codes, scales in _each_way(x, rows, columns):
        quantize_tiles(codes, scales, lines, (1, lines.shape[1]), rule, None, None)


def quantize_groups(
    x: Tensor,
    ends: Tensor,
    rows: Coded,
    columns: Coded,
    scaling: str,
    rule: ScaleRule,
    round_up: bool,
    hadamard: bool,
) -> None:
    (_, tokens, k), length = x.shape, block_length(scaling)
    spans = token_spans(ends, tokens, length)
    padded = x.new_zeros(k, padded_length(scaling, tokens, len(spans)), dtype=torch.float32)
    for given, placed in spans:
        padded[:, placed][:, : given.stop - given.start] = x[0, given].t()
    if scaling == "tensor":
        find_tensor_scale(rows.scales.view(1), x[0], rule)
    x = x.clone()
    x[0, spans[-1][0].stop :] = 0
    if scaling == "mx":
        quantize_mx(x, rows, None, round_up)
        quantize_mx((_hadamard(padded) if hadamard else padded)[None], columns, None, round_up)
    elif scaling == "tensor":
        columns.scales.copy_(rows.scales)
        for lines, (codes, scale) in ((x.float(), rows), (padded, columns)):
            codes.copy_(hifloat8_codes(lines / scale))
    elif scaling == "block":
        for lines, (codes, scales) in ((x[0], rows), (padded, columns)):
            quantize_tiles(codes[0], scales[0], lines, (1, length), rule, None, None)
    else:
        quantize_tiles(rows.codes[0], rows.scales[0], x[0], (1, k), rule, None, None)
        columns.codes.zero_()
        columns.scales.fill_(rule.least_scale)
        for group, (_, placed) in enumerate(spans):
            if size := placed.stop - placed.start:
                coded = columns.codes[0, :, placed], columns.scales[0, :, group, None]
                quantize_tiles(*coded, padded[:, placed], (1, size), rule, None, None)


def _hadamard(lines: Tensor) -> Tensor:
    """Four rounds of sums and differences, in the order that the kernels take them."""
    signs = [-0.25 if HADAMARD_SIGNS >> token & 1 else 0.25 for token in range(HADAMARD)]
    runs = lines.view(-1, HADAMARD) * lines.new_tensor(signs)
    for _ in range(4):
        even, odd = runs[:, ::2], runs[:, 1::2]
        runs = torch.cat((even + odd, even - odd), 1)
    return runs.view(lines.shape)


def _each_way(x: Tensor, rows: Coded, columns: Coded | None) -> Iterator[list[Tensor]]:
    """The values, codes and scales of each output, as matrices."""
    for stack, coded in ((x, rows), (x.mT, columns)):
        if coded is not None:
            yield [tensor.flatten(0, 1) for tensor in (stack, *coded)]
