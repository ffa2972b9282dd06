"""Codes from 0 to 15, two a byte, the first in the low nibble."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.nibbles import integer_plane


@triton.jit
def decode(packed: tl.tensor) -> tl.tensor:
    wide = packed.to(tl.int32)
    return tl.interleave(wide & 15, wide >> 4).to(tl.float32)


@triton.jit
def plane(
    words: tl.tensor,
    zero_points: tl.tensor,
    PLANE: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    return integer_plane(words, zero_points, PLANE, 0, HALF, PTX)
