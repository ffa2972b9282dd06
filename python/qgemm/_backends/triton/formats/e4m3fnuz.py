"""AMD's E4M3: a bias of 8, no -0, and NaN in its place. Kernels always get it as bytes."""

import triton
import triton.language as tl

from qgemm._backends.triton.formats.encode import fp8_codes


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    bits = (codes.to(tl.int32) << 7) & ~0x4000  # a float16's, whose bias is larger by 7
    values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 128.0
    return tl.where(codes == -128, float("nan"), values)


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """The bytes of the nearest codes. They saturate."""
    codes = fp8_codes(values, tl.full((), 1.0, tl.float32), 240.0, 3, -7).to(tl.int32)
    return tl.where(values != values, -128, tl.where(codes == -128, 0, codes)).to(tl.int8)
