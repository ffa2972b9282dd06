"""How a dynamic quantizer turns the range of some values into their float32 scale."""

from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_NORMAL = 2.0**-126
# A range narrower than this share of its magnitude would need a zero point past 2^24.
NARROWEST_RANGE = 2.0**-16

_EXPONENT_BITS = 0x7F800000
_FRACTION_BITS = 0x007FFFFF


class ScaleRule(NamedTuple):
    """The arithmetic that every backend follows, all of it in float32 and correctly rounded.

    Without a zero point, and with `bound` the op's `scale_ub` or infinity:

        scale = max(min(max(amax, least_amax), bound) / highest, least_scale)
        code = clamp(x / scale, lowest, highest), rounded to nearest even

    With a zero point, the range [low, high] is first widened to include 0 if `span_zero` is set or
    high - low <= NARROWEST_RANGE * amax. Then, with steps = highest - lowest:

        scale = max((high - low) / steps, least_scale)    # high / steps - low / steps on overflow
        zero_point = round(lowest - low / scale)
        code = clamp(round(x / scale) + zero_point, lowest, highest)

    A NaN among the values makes the scale NaN. A NaN quotient is FP8's NaN, and in INT8 it is
    code 0 and zero point 0.
    """

    lowest: float
    highest: float
    least_amax: float = 0.0
    least_scale: float = SMALLEST_NORMAL
    power_of_two: bool = False  # round the scale up to one, by its bits
    span_zero: bool = False
    truncates: bool = False  # dynamic INT8 without a zero point: round toward zero instead

    def symmetric(self, amax: Tensor, scale_ub: Tensor | None = None) -> Tensor:
        amax = amax.clamp(min=self.least_amax)
        if scale_ub is not None:
            amax = torch.minimum(amax, scale_ub)
        scales = divide(amax, self.highest).clamp(min=self.least_scale)
        if not self.power_of_two:
            return scales
        raised = (scales.view(torch.int32) + _FRACTION_BITS) & _EXPONENT_BITS
        return torch.where(scales.isnan(), scales, raised.view(torch.float32))

    def asymmetric(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scales, and the int32 zero points."""
        widen = (high - low <= NARROWEST_RANGE * torch.maximum(high, -low)) | self.span_zero
        low = torch.where(widen, low.clamp(max=0), low)
        high = torch.where(widen, high.clamp(min=0), high)
        span, steps = high - low, self.highest - self.lowest
        apart = divide(high, steps) - divide(low, steps)
        scales = torch.where(span.isinf(), apart, divide(span, steps)).clamp(min=self.least_scale)
        return scales, (self.lowest - low / scales).round().nan_to_num(0).int()


def divide(x: Tensor, divisor: float) -> Tensor:
    """On a GPU, torch would divide by a Python number by multiplying with its reciprocal."""
    return x / torch.full_like(x, divisor)
