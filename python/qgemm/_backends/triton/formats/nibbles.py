"""What the inline PTX of the 4-bit elements shares.

It takes four bytes in $4, and leaves the two 16-bit values of each in one of $0 to $3. It asks no
order of the bytes, so the compiler loads them straight into the layout of an MMA's operand.
"""

import math

import triton
import triton.language as tl

from qgemm._backends.triton.formats import NIBBLE_HEADROOM


def integer_ptx(signed: bool, half: bool) -> tl.constexpr:
    """A code in the low bits of 1024, or of bfloat16's 128, adds its value to that.

    Flipping the sign bit of a `signed` code adds 8 more.
    """
    type, one, base = ("f16", 0x3C00, 0x6400) if half else ("bf16", 0x3F80, 0x4300)
    smaller = 0 if half else int(math.log2(NIBBLE_HEADROOM)) * 0x00800080  # off both exponents
    one, base = one * 0x10001 - smaller, (base + 8 * signed) * 0x10001
    pairs = "".join(
        f"prmt.b32 pair, $4, high, {0x4400 + 0x1111 * byte};"
        f"lop3.b32 pair, pair, 0x000f000f, {base}, 0x6a;"  # pair & mask ^ base
        f"fma.rn.{type}x2 ${byte}, pair, one, offset;"
        for byte in range(4)
    )
    return tl.constexpr(
        "{ .reg .b32 high, pair, one, offset; shr.b32 high, $4, 4;"
        f"mov.b32 one, {one}; mov.b32 offset, {(base - smaller) | 0x80008000}; {pairs} }}"
    )


@triton.jit
def unpack(packed: tl.tensor, PTX: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    pairs = tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [packed], tl.int32, True, 4)
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(TYPE, bitcast=True)


@triton.jit
def multiply(values: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """The compiler would take the pairs that `unpack` made apart, and multiply each half."""
    if values.dtype.is_fp32():
        values *= factors
    else:
        # Ampere has no other product of bfloat16 pairs. The addend is -0.
        FMA: tl.constexpr = "fma.rn.f16x2" if values.dtype.is_fp16() else "fma.rn.bf16x2"
        PTX: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0x80008000;" + FMA + " $0, $1, $2, z; }"
        values = tl.inline_asm_elementwise(PTX, "=r,r,r", [values, factors], values.dtype, True, 2)
    return values
