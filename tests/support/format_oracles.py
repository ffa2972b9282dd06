"""The formats of docs/formats.md and their GEMMs, worked out in float64 and with ml_dtypes.

A format that has no codec here takes the registry's reference.
"""

import ml_dtypes
import numpy as np
import torch

from qgemm._core.formats import FORMATS
from tests.support import oracles
from tests.support.operands import E4M3, E5M2, INT8, raw

MX = {
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}
# The formats that have a codec here, and the dtypes of their codes.
CODECS = {
    "fp8": E4M3,
    "fp8_e5m2": E5M2,
    "int8": INT8,
    "fp8_block": E4M3,
    "mxfp8_e4m3": E4M3,
    "mxfp8_e5m2": E5M2,
    "mxfp4": torch.uint8,
    "hifloat8": torch.uint8,
    "int4": torch.uint8,
    "uint4": torch.uint8,
    "nvfp4": torch.uint8,
}
_GROUPS = {"int4": 128, "uint4": 128, "nvfp4": 16}  # of the other 4-bit formats, by default
DTYPES = {name: format.dtype for name, format in FORMATS.items()} | CODECS


def _hifloat8(code):
    """One code's value, read from its bits as text."""
    special = {0x00: 0.0, 0x80: np.nan, 0x6F: np.inf, 0xEF: -np.inf}
    sign, bits = (-1) ** (code >> 7), f"{code:08b}"[1:]
    if code in special:
        return special[code]
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23)
    widths = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
    (prefix,) = filter(bits.startswith, widths)
    field, mantissa = bits[len(prefix) :][: widths[prefix]], bits[len(prefix) + widths[prefix] :]
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return sign * int("1" + mantissa, 2) * 2.0 ** (exponent - len(mantissa))


HIFLOAT8 = np.array([_hifloat8(code) for code in range(256)])


def every_value(dtype):
    """All 65536, in the order of their bits."""
    return torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)


@np.errstate(all="ignore")
def mx_codes(x, format, rounding="up"):
    """The codes and scale bytes of `x` along its last axis."""
    x, limits = x.double().cpu().numpy(), ml_dtypes.finfo(MX[format])
    *rows, length = x.shape
    padded = np.pad(x, [(0, 0)] * len(rows) + [(0, -length % 32)])
    blocks = padded.reshape(*rows, padded.shape[-1] // 32, 32)
    amax, largest = np.abs(blocks).max(-1, keepdims=True), float(limits.max)
    exponents = np.floor(np.log2(amax)) - np.floor(np.log2(largest))
    if rounding == "up":
        exponents += amax / 2**exponents > largest
    finite = np.isfinite(amax)
    exponents = np.where(finite, np.maximum(exponents, -127), 128)
    codes = np.clip(blocks / 2**exponents, -largest, largest).astype(MX[format]).view(np.uint8)
    codes = np.where(finite, codes, 2 ** (limits.bits - 1) - 1).reshape(padded.shape)
    codes[..., length:] = 0
    if format == "mxfp4":
        codes = (codes[..., ::2] + 16 * codes[..., 1::2])[..., : (length + 1) // 2]
    else:
        codes = codes[..., :length]
    scales = torch.from_numpy((exponents[..., 0] + 127).astype(np.uint8))
    return torch.from_numpy(codes.astype(np.uint8)).view(DTYPES[format]), scales


@np.errstate(all="ignore")
def hifloat8_codes(x):
    """The codes of `x`, and its scale with the same rank."""
    x = x.float().cpu().numpy()
    scale = np.maximum(np.abs(x).max(initial=0) / np.float32(15), np.float32(oracles.LEAST_SCALE))
    scaled = (x / scale).astype(np.float64)
    # The first of equal distances wins, so the larger magnitudes come first.
    order = np.argsort(-np.abs(HIFLOAT8))
    order = order[np.isfinite(HIFLOAT8[order])]
    codes = order[np.abs(scaled[..., None] - HIFLOAT8[order]).argmin(-1)]
    codes = np.where(np.isnan(scaled), 0x80, codes).astype(np.uint8)
    return torch.from_numpy(codes), torch.full((1,) * x.ndim, float(scale))


@np.errstate(all="ignore")
def four_bit_codes(x, format, group):
    """A finite matrix's codes and scales, then UINT4's zero points or NVFP4's global scale."""
    x, extras, single = x.float().cpu().numpy(), [], np.float32
    (rows, k), least = x.shape, single(oracles.LEAST_SCALE)
    if format == "nvfp4":
        factor = max(np.abs(x).max() / single(6 * 448), least) if x.size else single(1)
        x, extras = x / factor, [torch.tensor([float(factor)])]
    groups = np.pad(x, [(0, 0), (0, -k % group)]).reshape(rows, -(-k // group), group)
    low, high = (extreme(groups, 2, keepdims=True, initial=0) for extreme in (np.min, np.max))
    if format == "int4":
        scales = np.maximum(np.maximum(high, -low) / single(7), least)
        codes = np.rint(groups / scales).astype(np.int8) & 15
    elif format == "uint4":
        scales = np.maximum((high - low) / single(15), least)
        points = np.rint(-low / scales)
        codes = np.clip(np.rint(groups / scales) + points, 0, 15)
        extras = [torch.from_numpy(points[..., 0].astype(np.uint8))]
    else:
        scales = np.clip(np.maximum(high, -low) / single(6), 2.0**-9, 448)
        scales = scales.astype(ml_dtypes.float8_e4m3fn).astype(single)
        codes = np.clip(groups / scales, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes.astype(np.uint8).reshape(rows, codes.shape[1] * group)[:, :k]
    codes = np.pad(codes, [(0, 0), (0, k % 2)])
    scales = torch.from_numpy(scales[..., 0]).to(E4M3 if format == "nvfp4" else torch.float32)
    return torch.from_numpy(codes[:, ::2] + 16 * codes[:, 1::2]), scales, *extras


def _four_bit_values(q):
    data, scales = (part.cpu().movedim(q.axis, -1) for part in (q.data, q.scales))
    places = torch.arange(q.shape[q.axis])
    groups = places // (q.block[1] if q.block else _GROUPS[q.format])
    codes, scales = data.long()[..., places // 2] >> 4 * (places % 2) & 15, scales.double()
    if q.format == "int4":
        codes = torch.where(codes < 8, codes, codes - 16)
    elif q.format == "uint4":
        codes = codes - q.zero_points.cpu().movedim(q.axis, -1)[..., groups]
    else:
        table = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
        codes, factor = torch.from_numpy(table)[codes], q.global_scale.cpu().double()
        scales = scales * factor.view(*factor.shape, *[1] * (scales.dim() - factor.dim()))
    return (codes * scales[..., groups]).movedim(-1, q.axis)


def quantized(x, format, block=None, rounding="up"):
    """The codes and scales of `x` along its last axis, then any other part, on the CPU."""
    if format in MX:
        return mx_codes(x, format, rounding)
    if format == "hifloat8":
        return hifloat8_codes(x)
    if format not in CODECS:
        parts = FORMATS[format].with_block(block).quantize(x.cpu(), round_up=rounding == "up")
        return tuple(part for part in parts if part is not None)
    if x.dim() > 2:
        matrices = [quantized(matrix, format, block) for matrix in x]
        return tuple(map(torch.stack, zip(*matrices, strict=True)))
    if format in _GROUPS:
        return four_bit_codes(x, format, block[1] if block else _GROUPS[format])
    tile = block or ((1, 128) if format == "fp8_block" else None)
    return oracles.tile_codes(x.cpu(), CODECS[format], tile)


def assert_quantized(q, x, rounding="up"):
    """`q` is `x` quantized along an axis, bit for bit."""
    codes, scales, *extras = quantized(x.movedim(q.axis, -1), q.format, q.block, rounding)
    assert q.shape == x.shape
    oracles.assert_same(q.scales, scales.movedim(-1, q.axis))
    oracles.assert_same(q.data, codes.movedim(-1, q.axis))
    if FORMATS[q.format].zero_points:
        oracles.assert_same(q.zero_points, extras[0].movedim(-1, q.axis))
    if FORMATS[q.format].global_scale:
        oracles.assert_same(q.global_scale, extras[-1].flatten())


def values(q):
    """What a `QuantizedTensor`, or a plain one, stands for: in float64, on the CPU."""
    if isinstance(q, torch.Tensor):
        return q.double().cpu()
    data, scales = q.data.cpu(), q.scales.cpu()
    if q.format not in CODECS:
        data, scales = (part.movedim(q.axis or 0, -1) for part in (data, scales))
        format, k = FORMATS[q.format].with_block(q.block), q.shape[q.axis or 0]
        points = None if q.zero_points is None else q.zero_points.cpu().movedim(q.axis, -1)
        factor = None if q.global_scale is None else q.global_scale.cpu()
        exact = format.dequantize(data, scales, k, torch.float64, points, factor)
        return exact.movedim(-1, q.axis or 0)
    if q.format in _GROUPS:
        return _four_bit_values(q)
    if q.format == "hifloat8":
        return torch.from_numpy(HIFLOAT8[data.numpy()]) * scales.double()
    if q.format not in MX:
        for axis in [] if q.block is None else [q.axis] if q.block[0] == 1 else [-2, -1]:
            scales = scales.index_select(axis, torch.arange(q.shape[axis]) // q.block[1])
        return data.double() * scales.double()
    places = np.arange(q.shape[q.axis])
    codes, scales = (raw(part).movedim(q.axis, -1).numpy() for part in (data, scales))
    if q.format == "mxfp4":
        codes = (codes[..., places // 2] >> 4 * (places % 2) & 15).astype(np.uint8)
    scales = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)[..., places // 32]
    with np.errstate(all="ignore"):
        return torch.from_numpy(codes.view(MX[q.format]).astype(float) * scales).movedim(-1, q.axis)


def gemm(a, b, *addends):
    """The exact result, and for each element a bound on the error of its float32 value.

    It holds where the tensor cores sum in float32, or where sums of FP8 codes are exact.
    """
    a, b = values(a), values(b)
    value, size = a @ b, a.abs() @ b.abs()
    for addend in (addend.double().cpu() for addend in addends if addend is not None):
        value, size = value + addend, size + addend.abs()
    # Tensor cores may truncate each addition. Each scale and addend also rounds.
    return value, (2 * len(b) + 6) * oracles.ROUNDOFF * size
