"""What each op must give, worked out apart from qgemm: in float64, or with ml_dtypes.

An activation that has no formula here takes the registry's, in float64.
"""

import math

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from qgemm._core.epilogue import ACTIVATIONS
from tests.support.operands import E4M3, E5M2, INT8, raw

ROUNDOFF = 2.0**-24  # of float32
LEAST_SCALE = 2.0**-126
LARGEST_CODE = {E4M3: 448, E5M2: 57344, INT8: 127}

# Hopper's FP8 instruction adds 32 products to the running sum. It truncates all 33 terms, and
# then their sum, to 13 bits below the leading bit of the largest.
_INSTRUCTION_K = 32
_INSTRUCTION_ERROR = 34 * 2.0**-13
_EXACT_BELOW = 2.0**12  # in units of the products' last bit

_NUMPY_FP8 = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
FORMULAS = {
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "swiglu_oai": lambda x: x.clamp(max=7) / (1 + torch.exp(-1.702 * x.clamp(max=7))),
}
UP_FORMULAS = {"swiglu_oai": lambda up: up.clamp(-7, 7) + 1}
_GELU_SLOPE = 1.13  # its greatest, which no activation exceeds near 0
_ACTIVATION_ERROR = 16 * ROUNDOFF  # a few roundings, and erf or exp within 2 ulps


def activated(name, x, error=0):
    """The activation of float64 `x`, and how far it can move if `x` is off by `error`."""
    formula = FORMULAS.get(name, ACTIVATIONS[name].function)
    value, moved = formula(x), _GELU_SLOPE * error + torch.zeros_like(x)
    for end in (x - error, x + error):  # where it is steeper, it is convex
        moved = moved.fmax((formula(end) - value).abs().nan_to_num(0, 0))
    return value, moved


def up_factor(name, up):
    """What a gated activation multiplies its gate by."""
    if name not in FORMULAS:
        return ACTIVATIONS[name].of_up(up)
    return UP_FORMULAS[name](up) if name in UP_FORMULAS else up


def gemm(
    a,
    b,
    a_scales,
    b_scales,
    bias=None,
    azp_adj=None,
    azp=None,
    activation=None,
    fast_accum=True,
    block_scaled=False,
    from_gpu=False,
):
    """The exact result, and for each element a bound on the error of its float32 value.

    `from_gpu` says that a GPU may have computed it, wherever the operands now are.
    """
    (m, k), n = a.shape, b.shape[1]
    window = 128 if block_scaled or not fast_accum else max(k, 1)
    value, size, error = (a.new_zeros(m, n, dtype=torch.float64) for _ in range(3))
    for index, start in enumerate(range(0, k, window)):
        total, slack = _sum(a[:, start : start + window], b[start : start + window], k, from_gpu)
        if azp_adj is not None and index == 0:
            total -= azp_adj.double().view(1, n) * (1 if azp is None else azp.double().view(-1, 1))
        if block_scaled:
            row, column = a_scales[:, index], b_scales[index].repeat_interleave(128)[:n]
        else:
            row, column = a_scales, b_scales
        scale = row.double().reshape(-1, 1) * column.double().reshape(1, -1)
        value += scale * total
        size += (scale * total).abs()
        error += scale.abs() * slack
    if bias is not None:
        value += bias.double().view(1, n)
        size += bias.double().view(1, n).abs()
    # A rounding for the cast, for each scale, for the bias and for each window's addition.
    error += (4 + math.ceil(k / window)) * ROUNDOFF * size
    return after_activation(activation, value, error)


def after_activation(name, value, error):
    """The exact result of an epilogue's activation, if it has one, and a bound on its error."""
    if name is None:
        return value, error
    result, error = activated(name, value, error)
    return result, error + _ACTIVATION_ERROR * value.abs().fmax(result.abs())


def plus(value, error, addend):
    """`value` + `addend`, with one more rounding, wherever among the others the addition comes."""
    addend = addend.double()
    return value + addend, error + 2 * ROUNDOFF * (value.abs() + addend.abs())


def _sum(a, b, k, from_gpu=False):
    """`a @ b`, and how far a backend's sum of it may be off, as part of one over `k` terms."""
    is_int8, a, b = a.dtype == INT8, a.double(), b.double()
    if is_int8 or not (a.numel() and b.numel()):
        return a @ b, 0
    total, peak = a.new_zeros(len(a), b.shape[1]), a.new_zeros(len(a), b.shape[1])
    steps = range(0, len(b), _INSTRUCTION_K)
    for start in steps:
        total += a[:, start : start + _INSTRUCTION_K] @ b[start : start + _INSTRUCTION_K]
        peak = torch.maximum(peak, total.abs())
    # A kernel may split K, and the sum over any stretch is a difference of two running sums.
    largest = torch.maximum(2 * peak, a.abs().amax(1, keepdim=True) * b.abs().amax(0))
    error = k * ROUNDOFF * (a.abs() @ b.abs())
    if a.is_cuda or from_gpu:
        error += len(steps) * _INSTRUCTION_ERROR * largest
    return total, torch.where(largest <= _EXACT_BELOW * _last_bit(a) * _last_bit(b), 0, error)


def _last_bit(codes):
    """The largest power of two that divides every finite code."""
    integers = (codes.nan_to_num(0, 0, 0).abs() * 2**16).long()
    return torch.where(integers == 0, 2**32, integers & -integers).min() / 2**16


def assert_rounded_once(result, value, error):
    """Each element must be the rounding of some number within `error` of `value`."""
    assert result.shape == value.shape
    low, high = ((value + side * error).float().to(result.dtype) for side in (-1, 1))
    good = torch.where(value.isfinite(), (low <= result) & (result <= high), ~result.isfinite())
    _assert_all(good, result, value)


def assert_saturated(result, value, error, scale):
    """The same for FP8 codes of `value / scale`, which may be a product by its reciprocal."""
    assert result.shape == value.shape
    value, error = (value / scale.double().view(())).cpu(), (error / scale.abs().view(())).cpu()
    error = (error + 3 * ROUNDOFF * value.abs()).nan_to_num(0, 0)
    low, high = (_codes(_numpy(value + side * error), result.dtype).float() for side in (-1, 1))
    result = result.cpu().float()
    good = torch.where(value.isnan(), result.isnan(), (low <= result) & (result <= high))
    _assert_all(good, result, value)


def assert_same(result, expected):
    """The same dtype, shape and bits, but that any NaN stands for any other."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    result, expected = result.cpu(), expected.cpu()
    both_nan = result.float().isnan() & expected.float().isnan()
    _assert_all((raw(result) == raw(expected)) | both_nan, result, expected)


def _assert_all(good, result, expected):
    wrong = (~good).nonzero()
    if len(wrong):
        first, last = tuple(wrong[0].tolist()), tuple(wrong[-1].tolist())
        raise AssertionError(
            f"{len(wrong)} of {good.numel()} elements are wrong, from {first} to {last}. The "
            f"first is {result.double()[first].item()}, not {expected.double()[first].item()}."
        )


@np.errstate(all="ignore")
def static_codes(x, scales, dtype, azp=None):
    """Codes for 2-D `scales`, each of which covers an equal tile of `x`."""
    x, scales = _numpy(x), _numpy(scales)
    if x.size:
        x = x * _spread(1 / scales, np.floor_divide(x.shape, scales.shape), x.shape)
    return _codes(x, dtype, 0 if azp is None else azp.item())


@np.errstate(all="ignore")
def tensor_codes(x, dtype):
    """Codes, and their one dynamic scale with shape [1, 1]."""
    amax = np.abs(_numpy(x)).max(initial=0)
    scale = np.maximum(amax / np.float32(LARGEST_CODE[dtype]), np.float32(LEAST_SCALE))
    scale = torch.tensor([[float(scale)]])
    return static_codes(x, scale, dtype), scale


@np.errstate(all="ignore")
def tile_codes(
    x, dtype, tile=None, *, eps=0.0, bound=math.inf, least=LEAST_SCALE, power_of_two=False
):
    """Codes and a dynamic scale for each tile, or for each row if `tile` is None."""
    values = _numpy(x)
    if tile is None:
        tile, amax = (1, values.shape[1]), np.abs(values).max(1, keepdims=True, initial=0)
    else:
        padded = functional.pad(x.float(), (0, -x.shape[1] % tile[1], 0, -x.shape[0] % tile[0]))
        down, across = np.floor_divide(padded.shape, tile)
        amax = np.abs(_numpy(padded)).reshape(down, tile[0], across, tile[1]).max((1, 3))
    amax = np.minimum(np.maximum(amax, np.float32(eps)), np.float32(bound))
    scales = np.maximum(amax / np.float32(LARGEST_CODE[dtype]), np.float32(least))
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    return _codes(values / _spread(scales, tile, values.shape), dtype), torch.from_numpy(scales)


@np.errstate(all="ignore")
def zero_point_codes(x, span_zero=False):
    """INT8 codes, and a scale and a zero point for each row."""
    x, steps, zero = _numpy(x), np.float32(255), np.float32(0)
    if not x.size:
        scales = torch.full((len(x), 1), LEAST_SCALE)
        return _codes(x, INT8), scales, torch.zeros_like(scales, dtype=torch.int32)
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    widen = span_zero | (high - low <= np.abs(x).max(1, keepdims=True) * np.float32(2.0**-16))
    low = np.where(widen, np.minimum(low, zero), low)
    high = np.where(widen, np.maximum(high, zero), high)
    scales = np.where(np.isinf(high - low), high / steps - low / steps, (high - low) / steps)
    scales = np.maximum(scales, np.float32(LEAST_SCALE))
    azp = np.nan_to_num(np.rint(np.float32(-128) - low / scales)).astype(np.int32)
    return _codes(x / scales, INT8, azp), torch.from_numpy(scales), torch.from_numpy(azp)


def _numpy(tensor):
    return tensor.cpu().float().numpy()


def _spread(scales, tile, shape):
    return scales.repeat(tile[0], 0).repeat(tile[1], 1)[: shape[0], : shape[1]]


def _codes(scaled, dtype, azp=0):
    if dtype == INT8:
        codes = np.clip(np.rint(scaled).astype(np.float64) + azp, -128, 127)
        return torch.from_numpy(np.nan_to_num(codes).astype(np.int8))
    codes = np.clip(scaled, -LARGEST_CODE[dtype], LARGEST_CODE[dtype]).astype(_NUMPY_FP8[dtype])
    return torch.from_numpy(codes.view(np.uint8)).view(dtype)
