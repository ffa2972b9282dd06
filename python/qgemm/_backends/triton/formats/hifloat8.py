"""Device functions between float32 and HiFloat8, whose fields docs/formats.md lays out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qgemm._backends.triton.runtime.launch import launch
from qgemm._core.formats import HIFLOAT8

_LARGEST = tl.constexpr(HIFLOAT8.largest)
_SMALLEST = tl.constexpr(2.0**-22)
# Ties round away from zero, so no bit after the first that is dropped can change a code. That
# leaves a float32's sign, its exponent and four bits of its mantissa.
_IGNORED_BITS = tl.constexpr(19)
_ENTRIES, _AT_ONCE = tl.constexpr(2**13), tl.constexpr(256)


def code_table(device: torch.device) -> Tensor:
    """What `hifloat8_codes` looks up, in far fewer instructions than working a code out."""
    table = torch.empty(_ENTRIES.value, dtype=torch.int8, device=device)
    launch(list_codes, _ENTRIES.value // _AT_ONCE.value, table)
    return table


@triton.jit(do_not_specialize=["first_program"])
def list_codes(table: tl.tensor, first_program: tl.tensor) -> None:
    entries = (first_program + tl.program_id(0)) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    values = ((entries - _ENTRIES // 2) << _IGNORED_BITS).to(tl.float32, bitcast=True)
    tl.store(table + entries, _nearest_codes(values))


@triton.jit
def hifloat8_codes(values: tl.tensor, table: tl.tensor) -> tl.tensor:
    return tl.load(table + _ENTRIES // 2 + (values.to(tl.int32, bitcast=True) >> _IGNORED_BITS))


@triton.jit
def _nearest_codes(values: tl.tensor) -> tl.tensor:
    """Ties round away from zero, and whatever is past the largest finite value saturates."""
    size = tl.abs(values)
    bits = tl.minimum(tl.maximum(size, _SMALLEST), _LARGEST).to(tl.int32, bitcast=True)
    far = tl.abs((bits >> 23) - 127)
    step = tl.where(far < 8, tl.where(far < 4, 1 << 20, 1 << 21), (1 << 22) + (far >> 4 << 22))
    bits = (bits + (step >> 1)) & -step

    exponent, eighths = (bits >> 23) - 127, (bits >> 20) & 7
    far = tl.abs(exponent)
    codes = tl.where(far < 8, 0x30 + 4 * far + (eighths >> 1), 0x50 + 2 * far + (eighths >> 2))
    codes = tl.where(far < 4, tl.where(far < 2, 0x08, 0x10) + 8 * far + eighths, codes)
    codes += tl.where(exponent < 0, tl.where(far < 2, 0x08, 0x10), 0)
    codes = tl.where(far < 16, codes, exponent + 23) | tl.where(values < 0, 0x80, 0)
    codes = tl.where(size < _SMALLEST / 2, 0, codes)
    return tl.where(values != values, 0x80, codes).to(tl.int8)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    wide = codes.to(tl.int32)
    low = wide & 0x7F
    # From 0x20 up, bit 4 is the exponent's sign. Its magnitude and the mantissa follow.
    fields = (wide & 0x0F) | 0x10
    fields = tl.where(low < 0x40, fields << 20, tl.where(low < 0x60, fields << 21, fields << 22))
    bits = (127 << 23) + fields - tl.where((wide & 0x10) != 0, (fields >> 23) << 24, 0)
    bits = tl.where(low < 0x20, (low << 20) + tl.where(low < 0x18, 126 << 23, 123 << 23), bits)
    bits = tl.where(low < 0x08, (low + 127 - 23) << 23, bits)
    bits = tl.where(low == 0x6F, 0x7F800000, bits) | ((wide & 0x80) << 24)
    bits = tl.where(low == 0, tl.where(wide == 0, 0, 0x7FC00000), bits)
    return bits.to(tl.float32, bitcast=True)
