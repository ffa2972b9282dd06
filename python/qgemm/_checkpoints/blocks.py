"""Restates 128 x 128 blocks of scales as smaller ones that divide their weights, and back.

Other readers misread ragged blocks or refuse them. Smaller blocks that repeat each scale give
every weight the value that it had.
"""

from torch import Tensor

from qgemm._core.formats import BLOCK
from qgemm._core.sizes import ceil_div

SHAPES = tuple([side, side] for side in range(1, BLOCK + 1) if BLOCK % side == 0)


def divided(scales: Tensor, side: int, n: int, k: int) -> Tensor:
    """The `scales` of a weight [n, k], as those of blocks of `side`."""
    return _repeated(scales, side, ceil_div(n, side), ceil_div(k, side))


def merged(name: str, scales: Tensor, side: int) -> Tensor:
    """The `scales` of blocks of `side`, as those of the blocks that kernels take."""
    joined = scales[:: BLOCK // side, :: BLOCK // side]
    if side < BLOCK and not _repeated(joined, side, *scales.shape).equal(scales):
        raise ValueError(
            f"{name} has blocks of {side} x {side} with scales of their own. They must repeat "
            f"one scale throughout each block of {BLOCK} x {BLOCK}."
        )
    return joined


def _repeated(scales: Tensor, side: int, rows: int, columns: int) -> Tensor:
    repeats = BLOCK // side
    return scales.repeat_interleave(repeats, 0)[:rows].repeat_interleave(repeats, 1)[:, :columns]
