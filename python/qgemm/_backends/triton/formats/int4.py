"""Two's complement codes from -8 to 7, two a byte, the first in the low nibble."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.nibbles import integer_ptx, unpack

_FLOAT16, _BFLOAT16 = (integer_ptx(signed=True, half=half) for half in (True, False))


@triton.jit
def decode(packed: tl.tensor) -> tl.tensor:
    wide = packed.to(tl.int32)
    return tl.interleave(wide << 28 >> 28, wide << 24 >> 28).to(tl.float32)


@triton.jit
def decode_ptx(packed: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return unpack(packed, _FLOAT16 if TYPE.is_fp16() else _BFLOAT16, TYPE)
