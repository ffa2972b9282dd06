"""Device functions for `ScaleRule`: from the range of some values to their scale."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.encode import round_to_even
from qgemm._core.formats import NARROWEST_RANGE

_NARROWEST_RANGE = tl.constexpr(NARROWEST_RANGE)
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers in the order of |x|, with NaN highest: their maximum, unlike a float's, keeps it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def symmetric_scale(
    amax: tl.tensor,
    scale_ub: tl.tensor,
    highest: tl.tensor,
    least_amax: tl.tensor,
    least_scale: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    amax = tl.maximum(amax, least_amax, _KEEP_NAN)
    if scale_ub is not None:
        amax = tl.minimum(amax, tl.load(scale_ub), _KEEP_NAN)
    scale = tl.maximum(tl.div_rn(amax, highest), least_scale, _KEEP_NAN)
    if POWER_OF_TWO:
        raised = (scale.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
        scale = tl.where(scale != scale, scale, raised.to(tl.float32, bitcast=True))
    return scale


@triton.jit
def asymmetric_scale(
    amax: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    least_scale: tl.tensor,
    SPAN_ZERO: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and the zero point. Of the three statistics, only `amax` need show a NaN."""
    if SPAN_ZERO:
        low, high = tl.minimum(low, 0.0), tl.maximum(high, 0.0)
    widen = high - low <= amax * _NARROWEST_RANGE
    low = tl.where(widen, tl.minimum(low, 0.0), low)
    high = tl.where(widen, tl.maximum(high, 0.0), high)
    span = high - low
    apart = tl.div_rn(high, 255.0) - tl.div_rn(low, 255.0)
    scale = tl.maximum(tl.where(span == float("inf"), apart, tl.div_rn(span, 255.0)), least_scale)
    scale = tl.where(amax != amax, amax, scale)
    zero_point = round_to_even(-128.0 - tl.div_rn(low, scale))
    return scale, tl.where(zero_point != zero_point, 0.0, zero_point)
