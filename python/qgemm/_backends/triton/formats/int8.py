"""INT8, which is decoded only to meet floats."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    return codes.to(tl.float32)
