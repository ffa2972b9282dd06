"""The norm, the gate and the MLP in float64, on the CPU.

A kernel's float32 sums and exponentials may round either way, so each step gives the least and the
greatest value that is right. Rounding is monotonic, so those bounds pass through it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from tests.support import oracles
from tests.support.operands import FP32, INT8

_NORM_ERROR = 32 * oracles.ROUNDOFF  # a sum of squares by a tree, rsqrt, and two products
_GATE_ERROR = 16 * oracles.ROUNDOFF  # of the gate's size: as `oracles.after_activation` has it
_TINY = 2.0**-126


class Bounds(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor

    @staticmethod
    def around(value, error):
        error = torch.as_tensor(error).nan_to_num(0, 0)
        return Bounds(value - error, value + error)

    def rounded(self, dtype):
        return Bounds(*(end.float().to(dtype).double() for end in self))

    def times(self, other):
        products = torch.stack([a * b for a in self for b in other])
        return Bounds(products.amin(0), products.amax(0))

    @property
    def middle(self):
        return self.low / 2 + self.high / 2

    @property
    def radius(self):
        return (self.high - self.low) / 2


def exactly(tensor):
    return Bounds(*2 * [tensor.cpu().double()])


def residual_sum(x, residual):
    return (x.cpu().float() + residual.cpu().float()).to(residual.dtype)


def normalized(total, weight, eps, first=None, last=FP32):
    """The normal values round to `first`, if it is given, and their product to `last`."""
    total = total.cpu().double()
    normal = total / (total.square().mean(-1, keepdim=True) + eps).sqrt()
    bounds = Bounds.around(normal, _NORM_ERROR * normal.abs())
    return (bounds.rounded(first) if first else bounds).times(exactly(weight)).rounded(last)


def gated(both, name, first=None, last=FP32):
    """Of the bounds of [gate, up]. The activation rounds to `first`, and the product to `last`."""
    gate, up = (Bounds(*ends) for ends in zip(*(_halves(end) for end in both), strict=True))
    value, error = oracles.activated(name, gate.middle, gate.radius)
    size = gate.middle.abs().fmax(value.abs())
    bounds = Bounds.around(value, error + _GATE_ERROR * size + _TINY * (size > 0))
    factor = Bounds(*(oracles.up_factor(name, end) for end in up))
    return (bounds.rounded(first) if first else bounds).times(factor).rounded(last)


def _halves(both):
    return both.unflatten(-1, (2, both.shape[-1] // 2)).unbind(-2)


def _scale_bounds(values, dtype, group, least=oracles.LEAST_SCALE, bound=torch.inf):
    """Of each row's scale, or each `group`'s."""
    nearest = torch.where(values.low * values.high > 0, values.low.abs().fmin(values.high.abs()), 0)
    ends = []
    for sizes in (nearest, values.low.abs().maximum(values.high.abs())):
        if group:
            sizes = functional.pad(sizes, (0, -sizes.shape[1] % group))
            amax = sizes.unflatten(1, (sizes.shape[1] // group, group)).amax(2)
        else:
            amax = functional.pad(sizes, (0, 1)).amax(1, keepdim=True)
        scales = amax.clamp(max=bound) / oracles.LARGEST_CODE[dtype]
        ends.append(scales.float().clamp(min=least).double())
    return Bounds(*ends)


def _spread(scales, group, k):
    return scales.repeat_interleave(group, 1)[:, :k] if group else scales


@np.errstate(all="ignore")
def _codes(quotients, dtype):
    return oracles._codes(quotients.float().numpy(), dtype).double()


def _assert_between(result, bounds, where):
    good = ((bounds.low <= result) & (result <= bounds.high)) | ~where
    oracles._assert_all(good, result, bounds.middle)


def assert_quantized(codes, scales, values, group=None, by_reciprocal=False, **rule):
    """Values that are not finite must show in their scale. The other codes follow their own."""
    codes, scales = codes.cpu(), scales.cpu()
    expected = _scale_bounds(values, codes.dtype, group, **rule)
    assert (codes.shape, scales.shape) == (values.low.shape, expected.low.shape)
    finite = expected.high.isfinite()
    assert scales.dtype == FP32 and torch.equal(scales.isfinite(), finite)
    _assert_between(scales.double(), expected, finite)
    scales, finite = (_spread(each, group, codes.shape[1]) for each in (scales, finite))
    ends = (end.float() * (1 / scales) if by_reciprocal else end.float() / scales for end in values)
    bounds = Bounds(*(_codes(end, codes.dtype) for end in ends))
    _assert_between(codes.double(), bounds, finite)


def assert_static(codes, scale, values):
    ends = (end.float() * (1 / scale.cpu().float().view(())) for end in values)
    ends = torch.stack([_codes(end, codes.dtype) for end in ends])
    assert codes.shape == values.low.shape
    _assert_between(codes.cpu().double(), Bounds(*ends.aminmax(dim=0)), values.middle.isfinite())


def assert_plain(result, values):
    oracles.assert_rounded_once(result.cpu(), values.middle, values.radius)


def projected(values, weight, scales, block_scaled):
    """The bounds of `linear` by FP8 or INT8 codes, before they round."""
    dtype = INT8 if weight.dtype == INT8 else oracles.E4M3
    group, k = 128 * block_scaled, weight.shape[1]
    codes, own = oracles.tile_codes(values.middle, dtype, (1, 128) if group else None)
    value, error = oracles.gemm(
        *(each.to(weight.device) for each in (codes, weight.t(), own, scales.t())),
        block_scaled=block_scaled,
        from_gpu=torch.cuda.is_available(),  # the hidden units' sums are never exact
    )
    # A value near a tie may get the other code, and its scale may be a little off.
    possible = Bounds(*(_spread(end, group, k) for end in _scale_bounds(values, dtype, group)))
    quotients = values.times(Bounds(1 / possible.high, 1 / possible.low))
    quotients = Bounds.around(quotients.middle, quotients.radius + 2.0**-22 * quotients.high.abs())
    decoded = Bounds(*(_codes(end, dtype) for end in quotients)).times(possible)
    taken = codes.double() * _spread(own, group, k)
    off = (decoded.high - taken).abs().maximum((decoded.low - taken).abs())
    sizes = scales.cpu().double().abs().view(*(*scales.shape, 1)[:2])
    if block_scaled:
        sizes = _spread(sizes, group, k).repeat_interleave(128, 0)[: len(weight)]
    return Bounds.around(value.cpu(), error.cpu() + off @ (weight.cpu().double().abs() * sizes).t())
