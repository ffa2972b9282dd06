"""FP8 with four bits of exponent, and no infinity."""

import triton
import triton.language as tl


@triton.jit
def _half(VALUE: tl.constexpr) -> tl.tensor:
    """A float16 constant. Before Triton 3.2, a Python number widens what it multiplies."""
    return tl.full((), VALUE, tl.float16)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    if codes.dtype == tl.int8:
        # Widening with the sign puts it in float16's first bit, and a copy, cleared, in the second.
        bits = (codes.to(tl.int32) << 7) & ~0x4000
        values = bits.to(tl.int16).to(tl.float16, bitcast=True) * _half(256.0)  # its bias is larger
        # NaN's code reads as 480, and alone overflows here. Unlike a test, this is done in pairs.
        values += values * _half(140.0) * _half(0.0)
    else:
        values = codes.to(tl.float16)
    return values
