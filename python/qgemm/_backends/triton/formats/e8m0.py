"""The scales of the MX formats: a byte that holds a float32's exponent."""

import triton
import triton.language as tl

_INFINITY_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    bits = tl.maximum(codes.to(tl.int32) << 23, 1 << 22)  # byte 0 is the denormal 2^-127
    return tl.where(bits == _INFINITY_BITS, _NAN_BITS, bits).to(tl.float32, bitcast=True)


@triton.jit
def store_mx_scales(
    scales: tl.tensor,
    inside: tl.tensor,
    amax_bits: tl.tensor,
    carry: tl.tensor,
    LARGEST_EXPONENT: tl.constexpr,
) -> tl.tensor:
    """Store the scale of each block, from its `amax_bits`, and return its inverse."""
    finite = amax_bits < _INFINITY_BITS
    codes = tl.maximum(((amax_bits + carry) >> 23) - LARGEST_EXPONENT, 0)
    tl.store(scales, tl.where(finite, codes, 255).to(tl.uint8), mask=inside)
    return tl.where(finite, (254 - codes) << 23, _NAN_BITS).to(tl.float32, bitcast=True)
