"""Operands as lines along the axis that a GEMM contracts: making them, and multiplying them."""

from typing import NamedTuple

import torch
from torch import Tensor

import qgemm
from qgemm import _ops
from qgemm._backends import token_blocks
from qgemm._backends.protocol import BLOCK
from qgemm._ops.formats import FORMATS
from qgemm.training._recipe import Recipe

ACTIVATION, WEIGHT, GRADIENT = "activation", "weight", "gradient"


class Lines(NamedTuple):
    """A plain tensor has no `scales` and no `format`."""

    data: Tensor
    scales: Tensor | None
    format: str | None
    block: tuple[int, int] | None
    length: int  # of a line, in values, with any padding

    def side(self) -> tuple[Tensor, Tensor | None, str | None]:
        return self.data, self.scales, self.format

    def quantized(self) -> "qgemm.QuantizedTensor":
        assert self.scales is not None and self.format is not None
        shape = torch.Size((*self.data.shape[:-1], self.length))
        return qgemm.QuantizedTensor(self.data, self.scales, self.format, -1, shape, self.block)


def encoding(recipe: Recipe | None, role: str) -> tuple[str | None, tuple[int, int] | None]:
    """The format and the block, as `quantize` names them."""
    if recipe is None:
        return None, None
    wide = role == GRADIENT and recipe.fp8_format == "hybrid"
    if recipe.format == "mxfp8":
        return "mxfp8_e5m2" if wide else "mxfp8_e4m3", None
    if recipe.format == "fp8_block":
        return recipe.format, (BLOCK if role == WEIGHT else 1, BLOCK)
    return "fp8_e5m2" if recipe.format == "fp8" and wide else recipe.format, None


def along_rows(x: Tensor, recipe: Recipe | None, role: str) -> Lines:
    format, block = encoding(recipe, role)
    if recipe is None:
        return Lines(x, None, None, None, x.shape[-1])
    data, scales = _ops.QUANTIZE(x, format, False, block, recipe.rounding, role == GRADIENT)
    return Lines(data, scales, format, block, x.shape[-1])


def dual(
    x: Tensor, recipe: Recipe | None, role: str, ends: Tensor | None = None
) -> tuple[Lines, Lines]:
    """The rows of `x`, and its columns. With `ends`, those are in `token_blocks`."""
    if recipe is None:
        return along_rows(x, None, role), along_rows(x.mT, None, role)
    (format, block), height = encoding(recipe, role), x.shape[-2]
    hadamard = recipe.with_rht and role != WEIGHT
    if hadamard and ends is None:  # as one group, which keeps its padding
        ends = x.new_full((1,), height, dtype=torch.int64)
    if ends is None:
        parts = _ops.QUANTIZE_DUAL(x, format, block, recipe.rounding, role == GRADIENT)
    else:
        parts = _ops.QUANTIZE_GROUPS(x, ends, format, recipe.rounding, role == GRADIENT, hadamard)
        height = token_blocks.padded_length(FORMATS[str(format)].scaling, height, ends.shape[0])
    rows = Lines(parts[0], parts[1], format, block, x.shape[-1])
    return rows, Lines(parts[2], parts[3], format, block, height)


def by_weight(
    a: Lines, weight: Lines, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A layer's result, or its input's gradient."""
    if ends is not None:
        return _ops.GROUPED_MATMUL(dtype, *a.side(), *weight.side(), a.length, ends, bias)
    if weight.format == "fp8" and a.scales is not None and weight.scales is not None:
        # Weights have both signs, so the tensor cores' own sum stays accurate. One over tokens
        # need not, and `over_tokens` keeps it in float32.
        return qgemm.scaled_mm(a.data, weight.data.t(), a.scales, weight.scales.t(), dtype, bias)
    return qgemm.matmul(a.quantized(), weight.quantized().t(), dtype, bias=bias)


def over_tokens(a: Lines, b: Lines, tokens: int, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A weight's gradient."""
    if ends is None and a.format != "fp8_block":
        return qgemm.matmul(a.quantized(), b.quantized().t(), dtype)
    sums = _ops.GROUPED_GRADIENT(dtype, *a.side(), *b.side(), tokens, ends)
    return sums[0] if ends is None else sums
