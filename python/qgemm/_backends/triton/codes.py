"""Device functions between values and codes.

FP8 is encoded by its bits on every target, since Triton's own cast is missing, or does not round
to nearest even, on those before Hopper.
"""

import triton
import triton.language as tl

_TWO_TO_23 = tl.constexpr(2.0**23)  # from here up, every float32 is an integer


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(x)
    rounded = tl.where(magnitude < _TWO_TO_23, (magnitude + _TWO_TO_23) - _TWO_TO_23, magnitude)
    return tl.where(x < 0, -rounded, rounded)


@triton.jit
def encode(
    scaled: tl.tensor,
    zero_point: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    FRACTION_BITS: tl.constexpr,
) -> tl.tensor:
    """The codes' bytes: INT8 if FRACTION_BITS is 0, else FP8, which has no zero point."""
    is_nan = scaled != scaled
    scaled = tl.where(is_nan, 0.0, scaled)
    if FRACTION_BITS == 0:
        scaled = round_to_even(scaled) + zero_point
    scaled = tl.minimum(tl.maximum(scaled, lowest), highest)
    if FRACTION_BITS == 0:
        codes = tl.where(is_nan, 0, scaled.to(tl.int32))
    else:
        codes = tl.where(is_nan, 0x7F, _fp8_bits(scaled, FRACTION_BITS))
    return codes.to(tl.int8)


@triton.jit
def _fp8_bits(x: tl.tensor, FRACTION_BITS: tl.constexpr) -> tl.tensor:
    """Round `x`, which is within the format's range, to nearest even."""
    BIAS: tl.constexpr = 2 ** (6 - FRACTION_BITS) - 1
    DROPPED: tl.constexpr = 23 - FRACTION_BITS
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    carry = (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)
    normal = ((bits + carry) >> DROPPED) - ((127 - BIAS) << FRACTION_BITS)
    subnormal = round_to_even(magnitude * 2.0 ** (BIAS - 1 + FRACTION_BITS)).to(tl.int32)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return sign | tl.where(magnitude < 2.0 ** (1 - BIAS), subnormal, normal)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """FP8 as float16, exactly. E4M3 comes as uint8, since the target has no type for it."""
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.uint16)
        magnitude = bits & 0x7F
        moved = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((bits & 0x80) << 8)
        # float16's exponent bias is larger by 8.
        values = moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    else:
        values = codes.to(tl.float16)
    return values
