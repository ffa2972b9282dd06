"""8-bit weights whose scales cover tiles that no kernel has, and the schemes that run them."""

import math
from collections.abc import Iterable

import torch

from qgemm._checkpoints.tensors import State
from qgemm._core import parts
from qgemm._core.formats import BLOCK, E4M3, SCHEMES, SQUARE_BLOCK, Format, Scheme
from qgemm._ops import quantize_weight

GROUPS = SCHEMES["w8a16"].weight.groups


def scheme_for(sources: Iterable[Format], quantizes_inputs: bool) -> Scheme:
    """The fastest one whose blocks each lie within a tile of all these, so that it is exact.

    Failing that, INT8 in the smallest groups, whose rounding is a fifth of FP8's.
    """
    formats = list(sources)
    tiles = [format.block or (1, BLOCK) for format in formats]
    rows, columns = (math.gcd(BLOCK, *sides) for sides in zip(*tiles, strict=True))
    is_fp8 = formats[0].element is E4M3 and columns in GROUPS
    is_square = is_fp8 and (rows, columns) == SQUARE_BLOCK
    if is_square and quantizes_inputs:
        return SCHEMES["fp8_block"]
    block = SQUARE_BLOCK if is_square else (1, max(columns, GROUPS[0]))
    scheme = SCHEMES["w8a16_fp8" if is_fp8 else "w8a16"].with_block(block)
    assert scheme is not None
    return scheme


def restated(state: State, source: Format, scheme: Scheme) -> State:
    """A matrix in the format `source`, as one of `scheme_for(source)`."""
    codes, scales, format = state["weight"], state["weight_scale"], scheme.weight
    (n, k), block = codes.shape, format.block
    assert block is not None
    tile = source.block or (1, k * BLOCK)
    if format.element is not source.element or tile[1] % block[1]:
        values = source.dequantize(codes, scales, k, scales.dtype)
        return state | parts.pack(format, *quantize_weight(values, scheme))
    rows, columns = (
        torch.arange(0, size, step, device=scales.device) // side
        for size, step, side in zip((n, k), block, tile, strict=True)
    )
    return state | {"weight_scale": scales[rows][:, columns]}
