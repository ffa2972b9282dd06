"""MX scales, E2M1 and HiFloat8, to and from float32. Each works along the last axis."""

import torch
from torch import Tensor
from torch.nn import functional

from qgemm._backends.encodings import HIFLOAT8_LARGEST, MX_BLOCK, MX_NAN, Element

# Each of HiFloat8's prefixes: its first code, and the bits of its exponent and of its mantissa.
_HIFLOAT8_PREFIXES = ((0x08, 0, 3), (0x10, 1, 3), (0x20, 2, 3), (0x40, 3, 2), (0x60, 4, 1))
_HIFLOAT8_INFINITY, _HIFLOAT8_NAN = 0x6F, 0x80


def mx_values(scales: Tensor) -> Tensor:
    bits = (scales.int() << 23).clamp(min=1 << 22)  # byte 0 is the denormal 2^-127
    return bits.view(torch.float32).masked_fill(scales == MX_NAN, torch.nan)


def mx_divide(values: Tensor, scales: Tensor, element: Element, round_up: bool) -> Tensor:
    """Write the scale byte of each block of `values`, and return them divided by their scales."""
    length = values.shape[-1]
    blocks = functional.pad(values, (0, -length % MX_BLOCK)).unflatten(-1, (-1, MX_BLOCK))
    amax = blocks.abs().amax(-1)
    exponents = (amax.view(torch.int32) + element.carry(round_up)) >> 23
    chosen = (exponents - element.largest_exponent).clamp(min=0)
    scales.copy_(torch.where(amax.isfinite(), chosen, MX_NAN))
    # Under `torch.set_flush_denormal`, byte 0 reads as zero, and dividing by it would give NaN.
    inverses = mx_values(254 - scales)  # 255 wraps round to itself
    return (blocks * inverses[..., None]).flatten(-2)[..., :length]


def e2m1_codes(values: Tensor) -> Tensor:
    """`values`, which are within 6 of zero or NaN, packed. NaN has no code, and gets that of 6."""
    size = values.abs().nan_to_num(6.0)
    # The steps are 0.5, 1 and 2, and the codes that they start from are even.
    large = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = torch.where(size < 2, (size * 2).round(), large).to(torch.uint8)
    codes |= (values.signbit() & ~values.isnan()).to(torch.uint8) << 3
    codes = functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def e2m1_values(packed: Tensor, length: int) -> Tensor:
    steps = torch.arange(8, dtype=torch.float32, device=packed.device)
    sizes = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
    codes = torch.stack((packed & 0x0F, packed >> 4), -1).flatten(-2)[..., :length]
    return torch.cat((sizes, -sizes))[codes.int()]


def hifloat8_codes(values: Tensor) -> Tensor:
    """Ties round away from zero, and whatever is past the largest finite value saturates."""
    sizes, order = _hifloat8_table(values.device)[:128].sort()
    size = values.abs().clamp(max=HIFLOAT8_LARGEST).contiguous()
    codes = order[torch.bucketize(size, (sizes[:-1] + sizes[1:]) / 2, right=True)]
    codes = torch.where((values < 0) & (codes > 0), codes | 0x80, codes)
    return codes.masked_fill(values.isnan(), _HIFLOAT8_NAN).to(torch.uint8)


def hifloat8_values(codes: Tensor) -> Tensor:
    return _hifloat8_table(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def _hifloat8_table(device: torch.device) -> Tensor:
    """The value of each code. It is computed on `device`, since a graph cannot capture a copy."""
    codes = torch.arange(256, dtype=torch.int32, device=device)
    low = codes & 0x7F
    bits = torch.where(low > 0, (low + 127 - 23) << 23, 0)
    for first, exponent_bits, mantissa_bits in _HIFLOAT8_PREFIXES:
        field, lead = (low - first) >> mantissa_bits, 2**exponent_bits // 2
        exponent = torch.where(field < lead, field + lead, -field)
        mantissa = (low % 2**mantissa_bits) << (23 - mantissa_bits)
        bits = torch.where(low >= first, ((exponent + 127) << 23) | mantissa, bits)
    sizes = bits.view(torch.float32).masked_fill(low == _HIFLOAT8_INFINITY, torch.inf)
    return torch.where(codes > low, -sizes, sizes).masked_fill(codes == _HIFLOAT8_NAN, torch.nan)
