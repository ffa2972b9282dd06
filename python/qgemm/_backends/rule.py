"""How a dynamic quantizer turns the range of some values into their scale."""

from typing import NamedTuple

SMALLEST_NORMAL = 2.0**-126
# A range narrower than this share of its magnitude would need a zero point past 2^24.
NARROWEST_RANGE = 2.0**-16


class ScaleRule(NamedTuple):
    """The arithmetic that every backend follows, all of it in float32 and correctly rounded.

    Without a zero point, and with `bound` the op's `scale_ub` or infinity:

        scale = max(min(max(amax, least_amax), bound) / highest, least_scale)
        code = clamp(x / scale, lowest, highest), rounded to nearest even

    With a zero point (INT8), the range [low, high] is first widened to include 0 if `span_zero`
    is set or high - low <= NARROWEST_RANGE * amax. Then:

        scale = max((high - low) / 255, least_scale)    # high / 255 - low / 255 on overflow
        azp = round(-128 - low / scale)
        code = clamp(round(x / scale) + azp, -128, 127)

    A NaN among the values makes the scale NaN. A NaN quotient is FP8's NaN, and in INT8 it is
    code 0 and zero point 0.
    """

    lowest: float
    highest: float
    least_amax: float = 0.0
    least_scale: float = SMALLEST_NORMAL
    power_of_two: bool = False  # round the scale up to one, by its bits
    span_zero: bool = False


E4M3 = ScaleRule(-448.0, 448.0)
INT8 = ScaleRule(-128.0, 127.0)
