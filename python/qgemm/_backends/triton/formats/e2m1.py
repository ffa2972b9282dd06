"""FP4: two codes a byte, the first in the low nibble."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.nibbles import unpack


def _ptx(high: str, low: str) -> tl.constexpr:
    """Looks up the `high` and the `low` bytes of four magnitudes at once, and adds their signs."""
    halves = "".join(
        f"prmt.b32 high, {high}, places; prmt.b32 low, {low}, places;"
        f"prmt.b32 signs, first, $4, {0x5140 + 0x2222 * half};"
        "lop3.b32 high, signs, 0x80808080, high, 0xea;"  # signs & mask | high
        f"prmt.b32 ${2 * half}, low, high, 0x5140; prmt.b32 ${2 * half + 1}, low, high, 0x7362;"
        "shr.b32 places, places, 16;"
        for half in range(2)
    )
    return tl.constexpr(
        "{ .reg .b32 places, first, high, low, signs;"
        f"and.b32 places, $4, 0x77777777; shl.b32 first, $4, 4; {halves} }}"
    )


_FLOAT16 = _ptx("0x3e3c3800, 0x46444240", "0, 0")
_BFLOAT16 = _ptx("0x3f3f3f00, 0x40404040", "0xc0800000, 0xc0804000")


@triton.jit
def _value(high_nibble: tl.tensor) -> tl.tensor:
    """The code in the top four bits of an int32, which become a float's sign and lowest powers."""
    bits = (high_nibble >> 6) & (0x01C00000 - 2**31)
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def decode(packed: tl.tensor) -> tl.tensor:
    wide = packed.to(tl.int32)
    return tl.interleave(_value(wide << 28), _value(wide << 24))


@triton.jit
def decode_ptx(packed: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return unpack(packed, _FLOAT16 if TYPE.is_fp16() else _BFLOAT16, TYPE)
