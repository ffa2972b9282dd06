"""4-bit codes as four planes: plane j has nibble j of every 16-bit word, so every fourth value.

A plane has the shape of the words, so the compiler loads those straight into the layout of an MMA's
operand. Putting the values in order would send them through shared memory. With few tokens, it is
far cheaper to take those apart in the same way.

An element's `plane` takes the words, and the zero points or the scales that join its values.
"""

import triton
import triton.language as tl

# (word >> shift & 15 ^ base) * 1 + offset, for two words at once.
_PTX = (
    "{{ .reg .b32 bits, one; mov.b32 one, {}; shr.b32 bits, $1, $4;"
    "lop3.b32 bits, bits, 0x000f000f, $2, 0x6a; fma.rn.{}x2 $0, bits, one, $3; }}"
)
_FLOAT16 = tl.constexpr(_PTX.format(0x3C003C00, "f16"))
_BFLOAT16 = tl.constexpr(_PTX.format(0x3F803F80, "bf16"))


@triton.jit
def integer_plane(
    words: tl.tensor,
    zero_points: tl.tensor,
    PLANE: tl.constexpr,
    FLIP: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """(code ^ FLIP) - zero point, exactly, in float16 if HALF and otherwise in bfloat16.

    A code in the low bits of 1024, or of bfloat16's 128, adds its value to that.
    """
    TYPE: tl.constexpr = tl.float16 if HALF else tl.bfloat16
    base = tl.full(words.shape, (0x6400 if HALF else 0x4300) | FLIP, tl.int16)
    offset = -(1024.0 if HALF else 128.0) - zero_points.to(tl.float32)
    if PTX:
        offset, shift = offset.to(TYPE), tl.full(words.shape, 4 * PLANE, tl.int32)
        values = tl.inline_asm_elementwise(
            _FLOAT16 if HALF else _BFLOAT16, "=r,r,r,r,r,r",
            [words, base, offset, shift], offset.dtype, True, 2,
        )  # fmt: skip
    else:
        biased = ((words >> 4 * PLANE) & 15 ^ base).to(tl.int16).to(TYPE, bitcast=True)
        values = (biased.to(tl.float32) + offset).to(TYPE)
    return values


@triton.jit
def token_planes(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth
