"""The number types that codes and scales are stored in, to and from float32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

MX_NAN = 255  # the E8M0 scale of a block that is not finite

# Each of HiFloat8's prefixes: its first code, and the bits of its exponent and of its mantissa.
_HIFLOAT8_PREFIXES = ((0x08, 0, 3), (0x10, 1, 3), (0x20, 2, 3), (0x40, 3, 2), (0x60, 4, 1))
_HIFLOAT8_INFINITY, _HIFLOAT8_NAN = 0x6F, 0x80


@dataclass(frozen=True, eq=False)
class Element:
    """A type that torch has a dtype for. Subclasses are those that it stores as bytes."""

    name: str  # as kernels know it
    dtype: torch.dtype
    bits: int
    largest: float
    is_integer: bool = False
    fraction_bits: int = 0  # with the next, only for the small floats that kernels round to
    least_exponent: int = 0  # of the smallest normal value

    @property
    def packing(self) -> int:
        """Codes in a stored element, along K, the first in the low bits."""
        return max(8 // self.bits, 1)

    @property
    def largest_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    def carry(self, round_up: bool) -> int:
        """Added to amax's bits, it raises the exponent where the largest code would fall short."""
        return int(2**24 * (1 - math.frexp(self.largest)[0])) - 1 if round_up else 0

    def encode(self, values: Tensor) -> Tensor:
        """The nearest codes to float32 `values` that are in range. NaN is an integer's 0."""
        return (values.round().nan_to_num_(0) if self.is_integer else values).to(self.dtype)

    def nearest(self, values: Tensor) -> Tensor:
        """The values of those codes."""
        return (
            values.round()
            if self.is_integer
            else self.decode(self.encode(values), values.shape[-1])
        )

    def decode(self, codes: Tensor, k: int) -> Tensor:
        """The float32 values of `codes`, whose rows hold `k`."""
        if self.is_integer or self.bits > 8 or not codes.is_cpu or torch.compiler.is_compiling():
            return codes.float()
        # On a CPU, looking FP8 codes up is several times faster than torch's cast.
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(self.dtype).float()
        return _look_up(table, codes.view(torch.uint8))


class _E8M0(Element):
    """MX's scales. They are chosen by their bits, so nothing encodes them."""

    def decode(self, codes: Tensor, k: int) -> Tensor:
        codes = codes.view(torch.uint8)
        bits = (codes.int() << 23).clamp(min=1 << 22)  # byte 0 is the denormal 2^-127
        return bits.view(torch.float32).masked_fill(codes == MX_NAN, torch.nan)


class _Int4(Element):
    """Unsigned if its largest value is 15, and otherwise two's complement."""

    def encode(self, values: Tensor) -> Tensor:
        return pack_nibbles(values.round().nan_to_num_(0).to(torch.int8).view(torch.uint8) & 0x0F)

    def decode(self, codes: Tensor, k: int) -> Tensor:
        values = unpack_nibbles(codes, k).float()
        return torch.where(values > self.largest, values - 16, values)


class _E2M1(Element):
    def encode(self, values: Tensor) -> Tensor:
        """NaN has no code, and gets that of 6."""
        size = values.abs().nan_to_num(6.0)
        # The steps are 0.5, 1 and 2, and the codes that they start from are even.
        large = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
        codes = torch.where(size < 2, (size * 2).round(), large).to(torch.uint8)
        return pack_nibbles(codes | (values.signbit() & ~values.isnan()).to(torch.uint8) << 3)

    def decode(self, codes: Tensor, k: int) -> Tensor:
        steps = torch.arange(8, dtype=torch.float32, device=codes.device)
        sizes = torch.where(steps < 4, steps / 2, torch.where(steps < 6, steps - 2, 2 * steps - 8))
        return _look_up(torch.cat((sizes, -sizes)), unpack_nibbles(codes, k))


class _HiFloat8(Element):
    def encode(self, values: Tensor) -> Tensor:
        """Ties round away from zero, and whatever is past the largest finite value saturates."""
        sizes, order = _hifloat8_table(values.device)[:128].sort()
        size = values.abs().clamp(max=self.largest).contiguous()
        codes = order[torch.bucketize(size, (sizes[:-1] + sizes[1:]) / 2, right=True)]
        codes = torch.where((values < 0) & (codes > 0), codes | 0x80, codes)
        return codes.masked_fill(values.isnan(), _HIFLOAT8_NAN).to(torch.uint8)

    def decode(self, codes: Tensor, k: int) -> Tensor:
        return _look_up(_hifloat8_table(codes.device), codes)


def _float(name: str, dtype: torch.dtype, **fields: int) -> Element:
    return Element(name, dtype, 8 * dtype.itemsize, torch.finfo(dtype).max, False, **fields)


FLOAT32 = _float("float32", torch.float32)
BFLOAT16 = _float("bfloat16", torch.bfloat16)
FLOAT16 = _float("float16", torch.float16)
E4M3 = _float("e4m3", torch.float8_e4m3fn, fraction_bits=3, least_exponent=-6)
E5M2 = _float("e5m2", torch.float8_e5m2, fraction_bits=2, least_exponent=-14)
# AMD's E4M3, which only `reduce` takes. Its bias is 8, and NaN has the code of -0.
E4M3FNUZ = Element("e4m3fnuz", torch.float8_e4m3fnuz, 8, 240.0, fraction_bits=3, least_exponent=-7)
INT8 = Element("int8", torch.int8, 8, 127.0, is_integer=True)
INT4 = _Int4("int4", torch.uint8, 4, 7.0, is_integer=True)
UINT4 = _Int4("uint4", torch.uint8, 4, 15.0, is_integer=True)
E2M1 = _E2M1("e2m1", torch.uint8, 4, 6.0, fraction_bits=1, least_exponent=0)
HIFLOAT8 = _HiFloat8("hifloat8", torch.uint8, 8, 32768.0)
E8M0 = _E8M0("e8m0", torch.uint8, 8, 2.0**127)


def pack_nibbles(codes: Tensor) -> Tensor:
    """The spare nibble of an odd row is 0."""
    codes = functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor, k: int) -> Tensor:
    return torch.stack((packed & 0x0F, packed >> 4), -1).flatten(-2)[..., :k]


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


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
