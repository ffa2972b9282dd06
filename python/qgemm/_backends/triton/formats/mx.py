"""Device functions for the MX formats: their scale bytes, and their elements."""

import triton
import triton.language as tl

_INFINITY_BITS = tl.constexpr(0x7F800000)
_NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def mx_values(codes: tl.tensor) -> tl.tensor:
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


@triton.jit
def fp8_codes(
    values: tl.tensor,
    inverse: tl.tensor,
    largest: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    LEAST_EXPONENT: tl.constexpr,
) -> tl.tensor:
    """The FP8 codes of `values` * `inverse`. Under a NaN they are 0x7F.

    Adding a float whose last bit is worth one step rounds to nearest even, and leaves the count
    of steps in the low bits. Those of the addend already count the codes of lower exponents.
    """
    DROPPED: tl.constexpr = 23 - FRACTION_BITS
    LEAST: tl.constexpr = (127 + LEAST_EXPONENT) << 23
    size = tl.minimum(tl.abs(values) * inverse, largest)
    power = tl.maximum(size.to(tl.int32, bitcast=True) & _INFINITY_BITS, LEAST)
    addend = power + (power >> DROPPED) + ((DROPPED << 23) - (LEAST >> DROPPED))
    steps = (size + addend.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(inverse == inverse, steps | sign, 0x7F).to(tl.int8)


@triton.jit
def _e2m1_value(high_nibble: tl.tensor) -> tl.tensor:
    """The code in the top four bits of an int32, which become a float's sign and lowest powers."""
    bits = (high_nibble >> 6) & (0x01C00000 - 2**31)
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def e2m1_values(packed: tl.tensor) -> tl.tensor:
    """[lines, n] bytes as [lines, 2 n] float32 values."""
    wide = packed.to(tl.int32)
    return tl.interleave(_e2m1_value(wide << 28), _e2m1_value(wide << 24))
