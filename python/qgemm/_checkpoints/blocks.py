"""Restates 128 x 128 blocks of scales as smaller ones that divide their weights, and back.

transformers takes a block's size from the count of scales, so it misreads ragged blocks or
refuses them. Smaller blocks that repeat each scale give every weight the value that it had.
"""

import math
from collections.abc import Iterable

from torch import Tensor

from qgemm._core.formats import BLOCK
from qgemm.nn import Experts, Linear

SCALES = "weight_scale_inv"  # their name in DeepSeek's layout
SIDES = tuple(side for side in range(1, BLOCK + 1) if BLOCK % side == 0)


def whole_side(layers: Iterable[Linear | Experts]) -> int:
    """The side of the largest square block that divides both `BLOCK` and every weight."""
    side = BLOCK
    for layer in layers:
        if isinstance(layer, Experts):
            side = math.gcd(side, layer.hidden_size, layer.intermediate_size)
        else:
            side = math.gcd(side, layer.in_features, layer.out_features)
    return side


def divided(scales: Tensor, side: int, rows: int, columns: int) -> Tensor:
    """`scales` as those of `rows` by `columns` blocks of `side`."""
    repeats = BLOCK // side
    return scales.repeat_interleave(repeats, 0)[:rows].repeat_interleave(repeats, 1)[:, :columns]


def merged(tensors: dict[str, Tensor], side: int) -> dict[str, Tensor]:
    """A checkpoint's `tensors`, with their blocks of `side` joined into those that kernels take."""
    if side == BLOCK:
        return tensors
    joined, repeats = dict(tensors), BLOCK // side
    for key, scales in tensors.items():
        if not key.endswith(SCALES) or scales.dim() != 2:
            continue
        joined[key] = scales[::repeats, ::repeats]
        expected = divided(joined[key], side, *scales.shape).float()
        if not expected.allclose(scales.float(), rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                f"{key} has blocks of {side} x {side} with scales of their own. They must repeat "
                f"one scale throughout each block of {BLOCK} x {BLOCK}."
            )
    return joined
