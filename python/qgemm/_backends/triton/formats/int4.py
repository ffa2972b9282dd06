"""Two's complement codes from -8 to 7, two a byte, the first in the low nibble."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.nibbles import integer_plane


@triton.jit
def decode(packed: tl.tensor) -> tl.tensor:
    wide = packed.to(tl.int32)
    return tl.interleave(wide << 28 >> 28, wide << 24 >> 28).to(tl.float32)


@triton.jit
def plane(
    words: tl.tensor,
    zero_points: tl.tensor,
    PLANE: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Flipping the sign bit adds 8."""
    return integer_plane(words, tl.full((1, 1), 8, tl.int32), PLANE, 8, HALF, PTX)
