"""What every backend knows of the number formats, and the tensors that it gets them in."""

from typing import NamedTuple

import torch
from torch import Tensor

MX_BLOCK = 32  # elements that share an MX scale
MX_NAN = 255  # the scale byte of a block that is not finite
MX_SCALES = (torch.uint8, torch.float8_e8m0fnu)
PACKED_E2M1 = torch.uint8  # two codes a byte, the first in the low nibble
HIFLOAT8_LARGEST = 32768.0


class Element(NamedTuple):
    """The codes of an MX format."""

    fraction_bits: int
    least_exponent: int  # of the smallest normal value
    largest_exponent: int
    largest_fraction: int  # the float32 fraction bits of the largest value

    @property
    def largest(self) -> float:
        return (1 + self.largest_fraction / 2**23) * 2**self.largest_exponent

    def carry(self, round_up: bool) -> int:
        """Added to amax's bits, it raises the exponent where the largest code would fall short."""
        return 0x7FFFFF - self.largest_fraction if round_up else 0


MX_ELEMENTS = {
    torch.float8_e4m3fn: Element(3, -6, 8, 0x600000),
    torch.float8_e5m2: Element(2, -14, 15, 0x600000),
    PACKED_E2M1: Element(1, 0, 2, 0x400000),
}


class Coded(NamedTuple):
    """Where a quantizer writes a stack of matrices, with scales along the last axis."""

    codes: Tensor  # contiguous, of rank 3
    scales: Tensor  # of rank 3; float32 ones may lie block by block, as the products read them


class Operand(NamedTuple):
    """One side of `matmul`, as lines along K: the rows of a, or the columns of b.

    | `scaling` | `scales` |
    |---|---|
    | None | None |
    | "line" | float32 [lines, 1], perhaps with a stride of 0 |
    | "block" | float32 [ceil(lines / `sharing`), ceil(K / 128)] |
    | "mx" | uint8 [lines, ceil(K / 32)] |
    """

    data: Tensor  # [lines, K], or [lines, ceil(K / 2)] for "e2m1"
    element: str  # "bfloat16", "float16", "e4m3", "e5m2", "int8", "e2m1" or "hifloat8"
    scales: Tensor | None = None
    scaling: str | None = None
    sharing: int = 1  # lines that have one row of scales
