"""Restates 128 x 128 blocks of scales as smaller ones that divide their weights, and back.

Other readers misread ragged blocks or refuse them. Smaller blocks that repeat each scale give
every weight the value that it had.
"""

import functools

from torch import Tensor

from qgemm._checkpoints.tensors import Deferred
from qgemm._core.formats import BLOCK
from qgemm._core.sizes import ceil_div

SHAPES = tuple([side, side] for side in range(1, BLOCK + 1) if BLOCK % side == 0)


def divided(state: dict[str, Tensor], side: int) -> Deferred:
    """The scales of a matrix's `state`, as those of blocks of `side`."""
    scales, (rows, columns) = state["weight_scale"], state["weight"].shape
    shape = ceil_div(rows, side), ceil_div(columns, side)
    make = functools.partial(_repeated, scales, side, *shape)
    return Deferred(shape[0] * shape[1] * scales.itemsize, make)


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
