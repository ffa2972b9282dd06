"""The order in which programs take a GEMM's tiles."""

import triton
import triton.language as tl


@triton.jit
def tile_of(program: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile. Programs walk down BAND rows of tiles before they move across."""
    BAND: tl.constexpr = 8  # they run together, and share columns of b in L2
    top = program // (BAND * across) * BAND
    height = tl.minimum(down - top, BAND)
    within = program - top * across
    return top + within % height, within // height
