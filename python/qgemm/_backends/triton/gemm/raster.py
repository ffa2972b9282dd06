"""The order in which programs take a GEMM's tiles."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)  # rows of tiles that run together and share columns of b in L2


@triton.jit
def tile_of(program: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile. Programs walk down _BAND rows of tiles before they move across."""
    top = program // (_BAND * across) * _BAND
    height = tl.minimum(down - top, _BAND)
    within = program - top * across
    return top + within % height, within // height
