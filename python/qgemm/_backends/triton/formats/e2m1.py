"""FP4: two codes a byte, the first in the low nibble."""

import triton
import triton.language as tl

# Of two words at once: a code's bits become a 16-bit float's sign and lowest powers.
_PTX = (
    "{{ .reg .b32 top, bits, unit, zero; mov.b32 unit, {1}; mov.b32 zero, 0x80008000;"
    "shl.b32 top, $1, $3; shr.b32 bits, top, {2}; and.b32 bits, bits, {3};"
    "lop3.b32 bits, top, zero, bits, 0xea;"
    "fma.rn.{0}x2 bits, bits, unit, zero; fma.rn.{0}x2 $0, bits, $2, zero; }}"
)
_FLOAT16 = tl.constexpr(_PTX.format("f16", 0x74007400, 3, 0x0E000E00))  # the unit is 2^14
_BFLOAT16 = tl.constexpr(_PTX.format("bf16", 0x7E807E80, 6, 0x01C001C0))  # 2^126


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
def plane(
    words: tl.tensor, scales: tl.tensor, PLANE: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    TYPE: tl.constexpr = tl.float16 if HALF else tl.bfloat16
    if PTX:
        scales, shift = scales.to(TYPE), tl.full(words.shape, 12 - 4 * PLANE, tl.int32)
        ASM: tl.constexpr = _FLOAT16 if HALF else _BFLOAT16
        values = tl.inline_asm_elementwise(
            ASM, "=r,r,r,r,r", [words, scales, shift], scales.dtype, True, 2
        )
    else:
        values = (_value(words.to(tl.int32) << 28 - 4 * PLANE) * scales).to(TYPE)
    return values
