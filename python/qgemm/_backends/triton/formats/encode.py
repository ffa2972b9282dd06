"""Device functions that round values to codes.

`encode` makes FP8 by its bits on every target, since Triton's own cast is missing, or does not
round to nearest even, on those before Hopper.
"""

import triton
import triton.language as tl

_TWO_TO_23 = tl.constexpr(2.0**23)  # from here up, every float32 is an integer
_INFINITY = tl.constexpr(0x7F800000)  # its bits, which are those of a float32's exponent


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(x)
    rounded = tl.where(magnitude < _TWO_TO_23, (magnitude + _TWO_TO_23) - _TWO_TO_23, magnitude)
    return tl.where(x < 0, -rounded, rounded)


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor, FUSED: tl.constexpr) -> tl.tensor:
    """`x` / `scale`, correctly rounded unless it is far below every code. `scale` is not denormal.

    Where a multiply and an add are FUSED, one Newton step corrects the product by the reciprocal.
    Both sides are first divided by the scale's power of two, so that the step cannot underflow.
    The signs are arranged to keep a -0.
    """
    if FUSED:
        bits = scale.to(tl.int32, bitcast=True)
        finite, special = (bits & _INFINITY) != _INFINITY, tl.where(bits == _INFINITY, 0, bits)
        unit = tl.where(finite, (254 << 23) - (bits & _INFINITY), special)
        unit = unit.to(tl.float32, bitcast=True)
        divisor = tl.where(finite, scale * unit, 1.0)
        inverse = -1.0 / divisor
        inverse = tl.fma(tl.fma(divisor, inverse, 1.0), inverse, inverse)  # now correctly rounded
        negated = x * (unit * -1.0)
        guess = negated * inverse
        quotient = tl.fma(tl.fma(guess, divisor, negated), inverse, guess)
    else:
        quotient = tl.div_rn(x, scale)
    return quotient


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
def cast_to_fp8(scaled: tl.tensor, highest: tl.tensor, FRACTION_BITS: tl.constexpr) -> tl.tensor:
    """What `encode` gives, in a few instructions, on a device that has `fp8_casts`.

    `highest` may be None if no value would round past it.
    """
    if highest is not None:
        KEEP_NAN: tl.constexpr = tl.PropagateNan.ALL
        scaled = tl.minimum(tl.maximum(scaled, -highest, KEEP_NAN), highest, KEEP_NAN)
    codes = scaled.to(tl.float8e4nv) if FRACTION_BITS == 3 else scaled.to(tl.float8e5)
    return codes.to(tl.int8, bitcast=True)


@triton.jit
def e2m1_codes(values: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """The code of `values` * `inverse` in the low byte of an int32. Under a NaN it is 7.

    The code is the sum of three ramps that rise in turn. Adding each to 2^23 rounds it to nearest
    even, and leaves it in the low bits. An NVIDIA card clamps to [0, 1] for nothing.
    """
    half, is_number = tl.abs(values) * (inverse * 0.5), inverse == inverse
    codes = tl.where(is_number, _TWO_TO_23, _TWO_TO_23 + 7)
    for ramp in tl.static_range(3):
        rise = half - ramp
        codes += tl.minimum(tl.where(rise > 0, rise, 0.0), 1.0) * (4 >> ramp)
    sign = (values.to(tl.int32, bitcast=True) >> 28) & tl.where(is_number, 8, 0)
    return codes.to(tl.int32, bitcast=True) | sign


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
    power = tl.maximum(size.to(tl.int32, bitcast=True) & _INFINITY, LEAST)
    addend = power + (power >> DROPPED) + ((DROPPED << 23) - (LEAST >> DROPPED))
    steps = (size + addend.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(inverse == inverse, steps | sign, 0x7F).to(tl.int8)
