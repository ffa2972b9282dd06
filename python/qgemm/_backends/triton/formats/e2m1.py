"""FP4: two codes a byte, the first in the low nibble."""

import triton
import triton.language as tl


@triton.jit
def _value(high_nibble: tl.tensor) -> tl.tensor:
    """The code in the top four bits of an int32, which become a float's sign and lowest powers."""
    bits = (high_nibble >> 6) & (0x01C00000 - 2**31)
    return bits.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def decode(packed: tl.tensor) -> tl.tensor:
    wide = packed.to(tl.int32)
    return tl.interleave(_value(wide << 28), _value(wide << 24))
