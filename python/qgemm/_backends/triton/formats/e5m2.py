"""FP8 with five bits of exponent: the high byte of a float16."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    if codes.dtype == tl.int8:
        values = (codes.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        values = codes.to(tl.float16)
    return values
